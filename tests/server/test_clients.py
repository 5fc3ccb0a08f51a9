"""What client libraries send. client_requests.json was recorded by real_clients.py."""

import json
from pathlib import Path

import jsonschema
import pytest

from tests import tiny
from tests.server.conftest import ACCENTED, TOOL_CALL
from tests.server.running import CHAT
from tests.templates import published, with_own_marks
from woqtool.server.chat_task import conversation_of
from woqtool.server.schema import ChatRequest

RECORDED = json.loads(Path(__file__).with_name("client_requests.json").read_text())
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
STRICT = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": CITY}}]


def answer(server, **fields):
    status, reply = server.ask(CHAT, {"messages": HELLO, "temperature": 0, "max_tokens": 60} | fields)
    assert status == 200, reply
    return reply["choices"][0]["message"]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_requests_are_answered(marked, name):
    for body in RECORDED[name]:
        status, reply = marked.ask(CHAT, body | {"max_tokens": 2, "max_completion_tokens": 2})
        assert status == 200, reply
        assert reply.endswith("data: [DONE]\n\n") if body.get("stream") else reply["usage"]["completion_tokens"]


def test_fields_that_cannot_change_the_answer_are_ignored(marked):
    earlier = {"role": "assistant", "content": "Yes"}
    notes = {"parsed": {}, "provider_specific_fields": {"a": 1}, "reasoning": "Hm", "annotations": [{}], "images": []}
    fields = {"metadata": {"a": "b"}, "service_tier": "auto", "safety_identifier": "x", "store": True}
    fields |= {"reasoning_effort": "xhigh", "modalities": ["text"], "chat_template_kwargs": {"enable_thinking": True}}
    fields |= {"add_generation_prompt": True, "skip_special_tokens": True, "min_tokens": 0, "stop": "", "priority": 1}
    expected = answer(marked, messages=[*HELLO, earlier, *HELLO])
    assert answer(marked, messages=[*HELLO, earlier | notes, *HELLO], **fields) == expected


def test_other_spellings_of_sampling(marked):
    greedy = answer(marked)
    assert answer(marked, temperature=1, top_p=0) == greedy
    assert answer(marked, repeat_penalty=5) == answer(marked, repetition_penalty=5) != greedy


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("openai-gpt-oss-120b", "xhigh", {"reasoning_effort": "high"}),
        ("openai-gpt-oss-120b", "medium", {"reasoning_effort": "medium"}),
        ("openai-gpt-oss-120b", "minimal", {"reasoning_effort": "low"}),
        ("Qwen-Qwen3-0.6B", "none", {"enable_thinking": False}),
        ("ibm-granite-granite-3.3-2B-Instruct", "low", {"thinking": True}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, effort, expected):
    request = ChatRequest.model_validate({"messages": HELLO, "reasoning_effort": effort})
    assert conversation_of(with_own_marks(published(name))[0], request).variables == expected | {"tools": None}


def test_a_strict_tool_is_held_only_once_its_call_opens(marked):
    assert "tool_calls" not in answer(marked, tools=STRICT, logit_bias={TOOL_CALL: -100})
    (call,) = answer(marked, tools=STRICT, logit_bias={TOOL_CALL: 100}, parallel_tool_calls=False)["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


def test_with_tools_and_a_format_the_answer_is_a_call_or_fits_the_format(marked):
    fields = {"tools": STRICT, "response_format": held_to({"const": {"sure": True}})}
    assert answer(marked, logit_bias={TOOL_CALL: 100}, **fields)["tool_calls"][0]["function"]["name"] == "weather"
    # The call is likelier than the JSON, but prose is likelier still.
    assert answer(marked, logit_bias={TOOL_CALL: 50, ACCENTED: 100}, **fields)["content"] == '{"sure": true}'


def test_a_forced_tool_whose_parameters_are_a_reference_to_themselves(marked):
    step = {"properties": {"done": {"const": True}, "next": {"$ref": "#"}}, "required": ["done"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"$defs": {"S": step}, "$ref": "#/$defs/S"}}}
    closing = {tiny.tokenizer().convert_tokens_to_ids("}"): 20}
    (call,) = answer(marked, tools=[tool], tool_choice="required", logit_bias=closing)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"done": True}


@pytest.mark.parametrize("begun", ['{"a": ', '{\n  "a":', '{"a": [1, 2]}'])
def test_an_answer_that_was_begun_goes_on_within_its_schema(marked, begun):
    fields = {"continue_final_message": True, "response_format": held_to({"const": {"a": [1, 2]}}), "max_tokens": 400}
    fields |= {"add_generation_prompt": False}  # vLLM requires it.
    rest = answer(marked, messages=[*HELLO, {"role": "assistant", "content": begun}], **fields)["content"]
    assert json.loads(begun + rest) == {"a": [1, 2]}
    assert marked.ask(CHAT, fields | {"messages": [*HELLO, {"role": "assistant", "content": "Sure"}]})[0] == 400


def test_an_added_token_with_accents_is_served_as_typed(marked):
    choice = marked.chat("Hello", logit_bias={ACCENTED: 100}, max_tokens=1, logprobs=True).choices[0]
    (scored,) = choice.logprobs.content
    assert choice.message.content == scored.token == bytes(scored.bytes).decode() == "Gr\u00f6\u00dfe"
