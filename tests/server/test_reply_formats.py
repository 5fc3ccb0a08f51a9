"""A published chat template writes an answer with a thought and calls, and the server must read them back."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.server.conftest import TEMPLATE
from woqtool.engines.readers import TemplateReader
from woqtool.tokenization.reply_formats import reply_format

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
FUNCTION = {
    "name": "weather",
    "description": "Looks ahead.",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "São Paulo", "days": 2}
QUESTION = [{"role": "user", "content": "Rain?"}]
# With the token that ends a turn.
PUBLISHED = {
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "GLM-4.6": None,
    "google-gemma-4-31B-it": "<|tool_response>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "openai-gpt-oss-120b": "<|call|>",
}


def read(template, prompt, pieces):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    reader = TemplateReader(reply_format(tokenizer, template, None).for_request(has_tools=True), prompt, TOOLS)
    parts = [*(reader.read(piece, False) for piece in pieces), reader.read("", True)]
    calls = [(call["name"], json.loads(call["arguments"])) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts).strip(), "".join(p.content for p in parts).strip(), calls


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_templates_call_is_read_back(name):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs the templates in llama.cpp's source: set LLAMA_CPP_SOURCE")
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "</s>"
    tokenizer.chat_template = template = Path(source, f"models/templates/{name}.jinja").read_text()
    call = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    answered = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    prompt = tokenizer.apply_chat_template(QUESTION, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template(answered, tools=TOOLS, tokenize=False)
    while not whole.startswith(prompt):  # a thought that it opens may be left out of the history
        prompt = prompt[: prompt.rstrip().rindex("\n") + 1]
    answer = whole[len(prompt) :]
    assert read(template, prompt, answer.split(PUBLISHED[name] or "\0")[0]) == ("", "", [("weather", ARGUMENTS)])


@given(st.integers(1, 40))
def test_reasoning_content_and_calls_however_the_text_is_cut(size):
    call = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>"
    text = f"<think>a < b</think>I will look.{call}\n{call}"
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert read(TEMPLATE, "<assistant>", pieces) == ("a < b", "I will look.", [("weather", ARGUMENTS)] * 2)


def test_a_thought_that_the_template_opened_and_one_that_a_user_wrote():
    assert read(TEMPLATE, "<assistant><think>\n", "so</think>yes") == ("so", "yes", [])
    assert read(TEMPLATE, "<user><think>\n<assistant>", "yes") == ("", "yes", [])


@pytest.mark.parametrize("call", ['{"name": "weather", "argu', "[1]</tool_call>", '{"name": 1}</tool_call>'])
def test_a_broken_call_becomes_content(call):
    _, content, calls = read(TEMPLATE, "<assistant>", f"<tool_call>{call}")
    assert (call[:3] in content, calls) == (True, [])


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_call_that_is_cut_short_is_no_call(is_closed):
    template = TEMPLATE.replace("{{ call.function | tojson }}", "<function={{ call.function.name }}><parameter=")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    reader = TemplateReader(reply_format(tokenizer, template, None).for_request(has_tools=True), "<assistant>", TOOLS)
    reader.cut_short()
    text = "<tool_call><function=weather><parameter=city>Lima</parameter><parameter=days>1"
    parts = reader.read(text + "2</parameter></function></tool_call>" * is_closed, True)
    assert (len(parts.calls), "Lima" in parts.content) == (is_closed, not is_closed)
