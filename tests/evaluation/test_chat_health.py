import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import tiny
from tests.chat_server import TOOLS_TEMPLATE
from woqtool.evaluation import chat_health
from woqtool.evaluation.chat_health import loops
from woqtool.evaluation.divergence import Reference
from woqtool.evaluation.fidelity import default_text

TIMER = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
TOOLS = [{"type": "function", "function": {"name": "timer", "parameters": TIMER}}]


@given(st.text(min_size=1, max_size=60), st.integers(0, 300))
def test_a_repeated_piece_is_a_loop_and_prose_is_not(piece, length):
    prose = default_text()[: 3 * length]
    assert not loops(prose)
    assert piece.isdecimal() or loops(prose + piece * 101)


def test_a_loop_may_number_its_items_and_needs_three_rounds():
    line = "Boil the water, and then let it cool for a while again.\n"
    assert loops("".join(f"{number}. {line}" for number in range(8, 11))) and not loops(2 * line)


def test_the_rates_are_those_of_transformers_own_answers(chatty, chatty_decoded, monkeypatch):
    monkeypatch.setattr(chat_health, "ANSWER_TOKENS", 20)
    monkeypatch.setattr(chat_health, "LOOP_CHARACTERS", 4)
    result = woqtool.evaluate(chatty.with_suffix(".gguf"), "chat_health", engine="torch", limit=8, log_samples="log")
    tokenizer, lines = tiny.tokenizer(), list(map(json.loads, Path("log").read_text().splitlines()))

    def answers(model):
        for line in lines:
            chat = [{"role": "user", "content": line["prompt"]}]
            prompt = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
            yield tokenizer.decode(model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1] :])

    ours, theirs = (
        list(answers(x)) for x in (chatty_decoded, transformers.AutoModelForCausalLM.from_pretrained(chatty))
    )
    assert [line["answer"] for line in lines] == ours != theirs and len(lines) == 5
    assert result.results["chat_health"]["loop_rate"] == sum(map(loops, ours)) / 5
    rates = {"loop_rate": sum(map(loops, theirs)) / 5, "unfinished_rate": 1, "bad_call_rate": None}
    assert result.float_rates == rates | {"same_call_rate": None}
    assert "shows the model no tools" in result.unmeasured["chat_health.bad_call_rate"]


def call(arguments, name="timer"):
    return {"content": None, "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@pytest.fixture
def with_tools(chatty, monkeypatch):
    """A source that shows tools, and always calls timer(5)."""
    source = Path(shutil.copytree(chatty, "source"))
    (source / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    written = tiny.tokenizer().encode('<tool_call>{"name": "timer", "arguments": {"minutes": 5}}</tool_call>')
    monkeypatch.setattr(Reference, "answers", lambda _, prompts, most: [[*written, 0] for _ in prompts])
    return source


def test_a_servers_calls_are_judged_as_its_client_gets_them(woq, deployed, with_tools):
    replies = {  # Each has the message, and whether its call is bad and the same.
        "same": (call('{ "minutes":5 }'), 0, 1),
        "other": (call('{"minutes": 6}'), 0, 0),
        "no call": ({"content": "Done."}, 0, 0),
        "wrong type": (call('{"minutes": "5"}'), 1, 0),
        "missing": (call("{}"), 1, 0),
        "unknown": (call('{"minutes": 5}', "clock"), 1, 0),
        "no JSON": (call('{"minutes": 5'), 1, 0),
        "left as text": ({"content": '<tool_call>{"name": "timer"'}, 1, 0),
        "error": (None, 1, 0),
        "loop": ({"content": "", "reasoning_content": "Let me see. " * 20}, 0, 0),
    }

    def scripted(body):
        if (message := replies[name := body["messages"][0]["content"]][0]) is None:
            return {"error": "The model produced output that does not match the expected format"}, 500
        return ({"choices": [{"message": message, "finish_reason": "length" if name == "loop" else "stop"}]},)

    deployed.scripted = scripted
    chats = [{"messages": [{"role": "user", "content": name}], "tools": TOOLS} for name in replies]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    result = woq(
        "eval", deployed.url, "--source", with_tools, "--task", "chat_health", "--data", "chats.jsonl", "--json"
    )
    rates = {name: result.json["results"]["chat_health"][name] for name in chat_health.METRICS}
    bad, same = (sum(reply[column] for reply in replies.values()) / 10 for column in (1, 2))
    assert rates == {"loop_rate": 0.1, "unfinished_rate": 0.1, "bad_call_rate": bad, "same_call_rate": same}
    assert list(result.json["float_rates"].values()) == [0, 0, 0, 1] and len(deployed.requests) == 10


def test_an_answer_that_ollama_gives_up_on_is_a_loop(deployed, with_tools, monkeypatch):
    monkeypatch.setattr("woqtool.engines.remote.description.VERSIONS", [("/version", "version", "Ollama")])
    deployed.scripted = lambda _: ({"choices": [{"message": {"content": "G" * 31}, "finish_reason": None}]},)
    rates = woqtool.evaluate(deployed.url, "chat_health", source=with_tools, limit=1).results["chat_health"]
    assert rates["loop_rate"] == rates["unfinished_rate"] == 1


@pytest.mark.parametrize(
    ("schema", "phrase"), [({"type": "nothing"}, "JSON Schema"), ({"$ref": "other.json"}, "Inline")]
)
def test_a_bad_schema_is_an_error(woq, deployed, with_tools, schema, phrase):
    tools = [{"type": "function", "function": {"name": "timer", "parameters": schema}}]
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Go."}], "tools": tools}))
    deployed.scripted = lambda _: ({"choices": [{"message": call("{}")}]},)
    woq("eval", deployed.url, "--source", with_tools, "--task", "chat_health", "--data", "chats.jsonl").fails(2, phrase)
