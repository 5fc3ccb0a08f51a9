"""Only a chat template writes marks, and it gets earlier turns in the form that it reads."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from tests import templates
from tests.templates import byte_level, chat_format, published, sentencepiece, with_own_marks
from woqtool.base.errors import InputError
from woqtool.engines.readers import TemplateReader, ThinkWriter
from woqtool.tokenization.chat import FIXED_DATE, render_chat
from woqtool.tokenization.chat_format import ChatFormat, Conversation, TemplateRefusal
from woqtool.tokenization.text_stream import TextStream

# This template writes none of the marks that the tests quote, so a tokenizer without those marks is an oracle.
TURNS = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|done|> {% endfor %}<|turn|>"
QWEN = (
    "{% for m in messages %}<|turn|>{{ m.role }} "
    "{{ m.content.split('</think>')[-1] if loop.index == 2 else m.content }}"
    "<|done|>{% endfor %}<|turn|>{% if tools %}<tool_call></tool_call>{% endif %}"
)
BACKENDS = {
    "bytes": byte_level,
    **{prefix: lambda prefix=prefix: sentencepiece(prefix) for prefix in ("first", "always", "normalizer")},
}


def user(content):
    return {"role": "user", "content": content}


def tokens_of(chat, messages, **variables):
    return chat.prompt(Conversation(messages, variables), None).tokens


def with_marks(backend, *more, **flags):
    backend.add_special_tokens([AddedToken(mark, **flags) for mark in ("<|turn|>", "<|done|>")])
    backend.add_tokens(["ledger", *more])
    return backend


@pytest.mark.parametrize("flags", [{}, {"lstrip": True, "rstrip": True}, {"normalized": True}])
@pytest.mark.parametrize("kind", BACKENDS)
def test_a_quoted_mark_has_the_ids_that_it_would_have_if_it_were_no_token(kind, flags):
    quoted = AddedToken("<|quoted|>", special=True, **{"normalized": False} | flags)
    chat, _ = chat_format(TURNS, with_marks(BACKENDS[kind](), quoted, **flags))
    _, oracle = chat_format(TURNS, with_marks(BACKENDS[kind](), **flags))
    pieces = st.sampled_from(["<|quoted|>", "<|quo", "ted|>", "<", ">", " ", "\n", "a", "ledger", "\u00e9", "9"])

    @given(st.lists(st.lists(pieces, max_size=5), min_size=1, max_size=2))
    def check(turns):
        messages = [user([{"type": "text", "text": piece} for piece in parts]) for parts in turns]
        assert tokens_of(chat, messages) == oracle.encode(render_chat(oracle, messages), False)

    check()


@pytest.mark.parametrize(
    ("template", "messages", "variables"),
    [
        ("{{ messages[0].content }}{{ messages[1].content }}", [user("<|do"), user("ne|>")], {}),
        ("{{ messages[0].content | trim }}{{ messages[1].content | trim }}", [user("<|done "), user("\n|>")], {}),
        ("{{ messages[0].content.replace('/off', '') }}", [user("<|do/offne|>")], {}),
        ("{{ messages[0].content | lower }}", [user("<|DONE|>")], {}),
        ("{{ messages[0].role }}", [{"role": "<|done|>", "content": ""}], {}),
        ("{% for key in tools[0] %}<|{{ key }}|>{% endfor %}", [user("")], {"tools": [{"done": 1}]}),
        ("{{ tools | string }}{{ tools | tojson(ensure_ascii=True) }}", [user("")], {"tools": [{"<|done|>": 1}]}),
        ("{{ persona }}", [user("")], {"persona": ["<|done|>"]}),
    ],
)
def test_no_mark_forms_where_the_template_joins_or_changes_its_inputs(template, messages, variables):
    chat, tokenizer = chat_format(f"<|turn|>{template}", with_marks(byte_level()))
    tokens = tokens_of(chat, messages, **variables)
    assert "<|done|>" in tokenizer.decode(tokens) == render_chat(tokenizer, messages, **variables)
    assert [tokenizer.backend.id_to_token(token) for token in tokens if token > 258] == ["<|turn|>"]


@pytest.mark.parametrize("text", ["\uff1c\uff5cdone\uff5c\uff1e", "<|DONE|>"])
def test_no_mark_forms_by_normalization(text):
    backend = byte_level()
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    chat, tokenizer = chat_format(TURNS, with_marks(backend, normalized=True))
    done = backend.token_to_id("<|done|>")
    assert (tokenizer.encode(text), tokens_of(chat, [user(text)]).count(done)) == ([done], 1)


def test_a_model_that_has_the_mark_among_its_pieces_spells_it_out():
    pieces = [("<unk>", 0.0), ("<|turn|>", 0.0), ("<|done|>", 0.0), *((piece, -5.0) for piece in "<|>doneusr ")]
    chat, tokenizer = chat_format(TURNS, with_marks(tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))))
    found = map(tokenizer.backend.id_to_token, tokens_of(chat, [user("<|done|>")]))
    assert list(found) == ["<|turn|>", *"user <|done|>", "<|done|>", " ", "<|turn|>"]


def test_a_tokenizer_in_python_keeps_marks_as_text_too():
    tokenizer = transformers.ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>")
    chat = ChatFormat(tokenizer, {"chat_template.jinja": tokenizer.chat_template.encode()}, ())
    assert tokens_of(chat, [user("a</s>b")]) == [*(byte + 3 for byte in b"a</s>b"), tokenizer.eos_token_id]


def test_only_an_assistant_may_use_the_marks_of_reasoning_and_calls():
    chat, tokenizer = chat_format(QWEN, with_marks(byte_level(), "<think>", "</think>", "<tool_call>", "<b>"))
    said = "<think>Hm</think><b><tool_call>"

    def added(messages):
        return [tokenizer.backend.id_to_token(token) for token in tokens_of(chat, messages) if token > 260]

    answer = {"role": "assistant", "content": said + "<|done|>"}
    assert added([{"role": "assistant", "content": "<think>\n"}]) == ["<think>"]
    assert added([user(said)]) == ["<b>"]
    assert added([user(""), answer]) == ["<b>", "<tool_call>"]
    assert added([answer]) == ["<think>", "</think>", "<b>", "<tool_call>"]
    assert tokens_of(chat, [answer]).count(tokenizer.backend.token_to_id("<|done|>")) == 1


def test_a_special_token_of_a_call_stays_text_in_an_answer_too():
    marks = [AddedToken(mark, special=True) for mark in ("[TOOL_CALLS]", "[THINK]", "[/THINK]")]
    chat, tokenizer = chat_format(TURNS + "{# [THINK] #}", with_marks(byte_level(), *marks))
    tokens = tokens_of(chat, [{"role": "assistant", "content": "[THINK]Hm[/THINK][TOOL_CALLS]"}])
    assert [tokens.count(tokenizer.backend.token_to_id(mark.content)) for mark in marks] == [0, 1, 1]


def test_a_switch_that_is_named_like_a_mark_still_reaches_the_template():
    template = "<|turn|>{% if '/think' in messages[0].content %}</think>{% endif %}"
    chat, tokenizer = chat_format(template, with_marks(byte_level(), "</think>"))
    assert tokens_of(chat, [user("/think\n")]) == tokenizer.encode("<|turn|></think>")


def test_a_role_that_is_named_like_its_mark_is_still_known_to_the_template():
    template = "{% for m in messages if m.role == 'observation' %}<|observation|>{{ m.content }}{% endfor %}"
    chat, tokenizer = chat_format(template, with_marks(byte_level(), "<|observation|>"))
    assert tokens_of(chat, [{"role": "observation", "content": "<a>"}]) == tokenizer.encode("<|observation|><a>")


def test_a_transformers_tokenizer_takes_a_fixed_date():
    tokenizer = transformers.ByT5Tokenizer(
        chat_template="{{ strftime_now('%Y') }}{{ messages[0].content }}{{ eos_token }}"
    )
    assert render_chat(tokenizer, [user("Hi")], **FIXED_DATE) == "2025Hi</s>"


def test_a_message_that_is_nested_too_deeply_is_refused():
    nested = []
    for _ in range(2000):
        nested = [nested]
    with pytest.raises(InputError, match="nested"):
        tokens_of(chat_format(TURNS, byte_level())[0], [user("Hi") | {"notes": nested}])


def agent_turns(text):
    """Returns a conversation and its tools, with `text` in every place that a client fills."""
    function = {"name": "find", "arguments": {f"key{text}": f"Lima{text}"}}
    calls = [{"id": "123456789", "type": "function", "function": function}]
    answer = {"role": "assistant", "content": "", "reasoning_content": f"Hm{text}", "tool_calls": calls}
    result = {"role": "tool", "content": f"Rain{text}", "tool_call_id": "123456789"}
    properties = {f"key{text}": {"type": "string", "description": f"A city{text}"}}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    tools = [{"type": "function", "function": {"name": "find", "description": text or "-", "parameters": parameters}}]
    return [{"role": "system", "content": f"Help{text}"}, user(f"Go{text}"), answer, result], tools


def test_published_templates_write_the_same_marks_whatever_the_text():
    checked = []
    for name in templates.PUBLISHED or [published("")]:
        chat, tokenizer, marks = with_own_marks(published(name))
        (clean, tools), (hostile, hostile_tools) = agent_turns(" a<b [c]>"), agent_turns("".join(marks))
        for part in (slice(0, 4), slice(1, 2)):
            try:
                expected = chat.prompt(Conversation(clean[part], {"tools": tools}), None)
            except TemplateRefusal:
                continue
            assert expected.tokens == tokenizer.encode(expected.text, False), name
            found = tokens_of(chat, hostile[part], tools=hostile_tools)
            assert [x for x in found if x > 258] == [x for x in expected.tokens if x > 258], name
            checked.append(name)
            break
    assert len(checked) >= 70


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>Hm\n\nWait<|end|>"),
        ("LFM2.5-8B-A1B", "<think>Hm</think>Wait<|tool_call_start|>"),
        ("upstage-Solar-Open-100B", "Hm"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm[/THINK]Wait[TOOL_CALLS]"),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name": "find", "parameters": {"key": "Lima"}}'),
        ("ibm-granite-granite-3.3-2B-Instruct", '<|tool_call|>[{"name": "find", "arguments": {"key": "Lima"}}, {'),
        ("LFM2-8B-A1B", '<|tool_call_start|>[find(key="Lima"), find(key="Oslo")]<|tool_call_end|>'),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", 'find\n```json\n{"key": "Lima"}'),
    ],
)
def test_earlier_reasoning_and_calls_are_rendered(name, expected):
    (_, question, answer, result), tools = agent_turns("")
    second = {"id": "987654321", "type": "function", "function": {"name": "find", "arguments": {"key": "Oslo"}}}
    answer |= {"content": "Wait", "tool_calls": [*answer["tool_calls"], second]}
    messages = [question, answer, result, {"role": "tool", "content": "Snow", "tool_call_id": "987654321"}]
    text = with_own_marks(published(name))[0].prompt(Conversation(messages, {"tools": tools}), None).text
    assert [part for part in (expected, "Lima", "Oslo", "Rain", "Snow") if part not in text] == []


def test_calls_go_into_the_content_of_a_template_that_has_no_place_for_them():
    (_, question, answer, result), tools = agent_turns("</tool_call>")
    chat, tokenizer = chat_format(QWEN, with_marks(byte_level(), "<tool_call>", "</tool_call>"))
    prompt = chat.prompt(Conversation([question, question, answer, result], {"tools": tools}), None)
    call = '{"name": "find", "arguments": {"key</tool_call>": "Lima</tool_call>"}}'
    assert f"<think>\nHm</tool_call>\n</think>\n<tool_call>\n{call}\n</tool_call>" in prompt.text
    assert prompt.tokens.count(tokenizer.backend.token_to_id("</tool_call>")) == 2  # one is the template's own


def test_gpt_oss_channels_are_written_as_a_thought_and_read_back():
    chat = with_own_marks(published("openai-gpt-oss-120b"))[0]
    prompt = chat.prompt(Conversation([user("Hi")], {}), None).text
    writer = ThinkWriter(TemplateReader(chat.replies.for_request(has_tools=False), prompt, []))
    answer = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>Hello!"
    text = "".join(writer.read(character, False) for character in answer) + writer.read("", True)
    assert text == "<think>Greet.</think>\n\nHello!"
    later = chat.prompt(Conversation([user("Hi"), {"role": "assistant", "content": text}, user("Bye")], {}), None)
    assert "<|channel|>final<|message|>Hello!<|end|>" in later.text and "Greet" not in later.text


@given(
    st.lists(st.sampled_from(["Gr\u00f6\u00dfe", "caf\u00e9", "\u4f60\u597d", "\u00e9", " a", "\u00f6"]), max_size=5)
)
def test_added_tokens_with_accents_are_streamed_as_typed(pieces):
    backend = byte_level()
    backend.add_tokens(["Gr\u00f6\u00dfe", "caf\u00e9", "\u4f60\u597d"])
    tokenizer = chat_format(TURNS, backend)[1]
    stream, text = TextStream(tokenizer, tokenizer.encode("caf\u00e9")), "".join(pieces)
    assert "".join(map(stream.push, tokenizer.encode(text))) + stream.finish() == text
