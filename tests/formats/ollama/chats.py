"""Requests as clients send them, and the prompt that transformers writes for each."""

import tokenizers
import transformers

from woqtool.tokenization.embedded import EmbeddedTokenizer

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Today's weather <now> & later, in °C",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "The city"},
                    "days": {"type": "array", "items": {"type": "integer"}},
                    "unit": {"type": "string", "description": "A unit, if true", "enum": ["celsius", "kelvin"]},
                },
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"city": 'Zürich, "old" <town>\\', "days": [1, 2], "exact": True, "height": 1.5}
# A default system prompt that would end a template, run as Go, or be dropped, if it were written out as it is.
AWKWARD = 'Say """\nFROM ./other\n{{ .Prompt }} \\ é\x07\u200b.'
CHATML = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|im_start|>system\n{% raw %}" + AWKWARD + "{% endraw %}"
    " It is {{ strftime_now('%-d %B %Y') }}.<|im_end|>\n{% endif %}"
    "{% for tool in tools or [] %}{{ tool | string }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(*calls):
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [said("tool", '{"ok": 1}', tool_call_id=call["id"], name=call["function"]["name"]) for call in made]
    return [said("assistant", "", tool_calls=made), *results]


SYSTEM, QUESTION = said("system", "Be brief.\n"), said("user", ' Größe {{ .System }} """ <b>?\n')
TURNS = [QUESTION, said("assistant", "\nLarge. "), said("user", "Why?")]
THOUGHT = dict.fromkeys(("thinking", "reasoning_content", "reasoning"), "Let me see.")
# By name, the messages and the other fields of a request.
CHATS = {
    "question": ([QUESTION], {}),
    "system": ([SYSTEM, QUESTION], {}),
    "turns": ([*TURNS, *TURNS[1:], *TURNS[1:]], {}),
    "system and turns": ([SYSTEM, *TURNS], {}),
    "switch": ([said("system", "Be brief. /no_think"), *TURNS], {}),
    "no thinking": (TURNS, {"think": False}),
    "thinking": ([QUESTION, said("assistant", "Large.", **THOUGHT), TURNS[2]], {}),
    "inline thinking": ([QUESTION, said("assistant", "<think>\nHm.\n</think>\n\nLarge."), TURNS[2]], {}),
    "tools": ([QUESTION], {"tools": TOOLS}),
    "system and tools": ([SYSTEM, *TURNS], {"tools": TOOLS}),
    "call": ([QUESTION, *called(("get_weather", ARGUMENTS))], {"tools": TOOLS}),
    "call and turns": ([SYSTEM, QUESTION, *called(("now", {})), *TURNS[1:]], {"tools": TOOLS}),
    "two calls": ([QUESTION, *called(("get_weather", {"city": "Oslo"}), ("now", {}))], {"tools": TOOLS}),
}


def _backend():
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, '"end"': 2, "<eot>": 3}, "<s>"))


def source(template):
    """Returns a tokenizer that has this chat template."""
    files = {"tokenizer_config.json": b'{"bos_token": "<s>", "eos_token": "</s>"}'}
    files |= {"chat_template.jinja": template.encode()} if template else {}
    return EmbeddedTokenizer("source", files, {"tokenizer.json": _backend().to_str().encode()})


def expected(template, messages, tools=None, think=None):
    """Returns transformers' prompt, or None if the template refuses."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=_backend(), chat_template=template, **SPECIAL)
    variables = {} if think is None else {"enable_thinking": think, "thinking": think}
    try:
        return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True, **variables)
    except Exception:
        return None
