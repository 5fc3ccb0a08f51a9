"""What a result says was tested, against the tokenizer's own counts. No score comes from no tokens."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import woqtool
from tests import tiny
from tests.evaluation.test_chat import Scripted
from woqtool.evaluation import chat_fidelity
from woqtool.evaluation.harness_model import HarnessModel
from woqtool.evaluation.settings import EvalSettings

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look_up", "arguments": {}}}]}
WITH_CALLS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<|endoftext|>{% endfor %}"
)


def count(text):
    return len(tiny.tokenizer().encode(text))


def test_a_context_that_no_passage_fills_is_said(woq, packed):
    (path := Path("short.txt").absolute()).write_text(text := tiny.sentences(1)[0])
    command = ("eval", packed, "--task", "fidelity", "--data", path)
    expected = {"data": "short.txt", "passages": 1, "tokens": count(text), "longest": count(text)}
    assert woq(*command, "--context", 128, "--json").json["tested"] == {"fidelity": expected}
    assert "No passage filled the context of 128" in " ".join(woq(*command, "--context", 128).out.split())
    assert "No passage" not in woq(*command, "--context", 16).out


def test_a_chat_counts_its_replies_and_its_whole_context(packed):
    messages = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A ferry."}]
    Path("a.jsonl").write_text(json.dumps({"messages": messages}))
    reply, prompt = count("A ferry.\n"), count("<user>What is it?\n<assistant>")
    assert woqtool.evaluate(packed, "chat_fidelity", data="a.jsonl").tested == {
        "chat_fidelity": {"data": "a.jsonl", "passages": 1, "tokens": reply, "longest": prompt + reply - 1}
    }


def test_each_task_of_a_group_and_the_group_itself(packed, passages):
    Path("tasks").mkdir()
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(passages)}}, "test_split": "test"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": ["yes", "never"], "doc_to_target": 0},
        "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text}}"},
    }
    for name, task in tasks.items():
        Path(f"tasks/{name}.yaml").write_text(json.dumps(shared | task | {"task": name, "doc_to_text": "{{text}}"}))
    group = {"group": "both", "task": list(tasks), "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/both.yaml").write_text(json.dumps(group))
    tested = woqtool.evaluate(packed, "both", include_path="tasks", limit=3).tested
    texts = tiny.sentences(3)
    assert tested["roll"] == {
        "data": "passages.jsonl",
        "passages": 3,
        "tokens": sum(map(count, texts)),
        "longest": max(map(count, texts)),
    }
    assert tested["choose"]["tokens"] == 3 * (count(" yes") + count(" never"))
    assert tested["choose"]["longest"] == max(count(f"{text} never") for text in texts) - 1
    assert tested["both"]["tokens"] == tested["roll"]["tokens"] + tested["choose"]["tokens"]


def test_a_generated_answer_counts_its_own_tokens():
    model = HarnessModel(Scripted("42"), "task", None, EvalSettings(("task",)))
    model.generate_until([SimpleNamespace(args=("How many?", {"until": ["\n"]}))])
    assert model.token_counts == {("How many?",): (count("42") + 1, count("How many?") + count("42"))}


@pytest.mark.parametrize(("kind", "arguments"), [("loglikelihood", ("Q", "")), ("loglikelihood_rolling", ("",))])
def test_a_request_without_tokens_is_refused(kind, arguments):
    model = HarnessModel(Scripted(""), "task", None, EvalSettings(("task",)))
    with pytest.raises(woqtool.InputError, match="no tokens"):
        getattr(model, kind)([SimpleNamespace(args=arguments)])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (CALL, "no place for the tool calls"),
        (CALL | {"content": "I will look."}, "no place for the tool calls"),
        ({"role": "assistant", "content": " "}, "Record 1"),
        ({"role": "assistant", "content": None}, "Record 1"),
        ({"role": "assistant", "content": [{"type": "text", "text": ""}]}, "Record 1"),
    ],
)
def test_a_turn_that_would_not_be_scored_is_refused(woq, packed, reply, cause):
    Path("a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}, reply]}))
    woq("eval", packed, "--task", "chat_fidelity", "--data", "a.jsonl").fails(2, cause)


@pytest.mark.parametrize(("task", "cause"), [("lambada_openai", "no text"), ("wikitext", "no tokens")])
def test_data_without_text_is_refused(woq, packed, task, cause):
    Path("a.jsonl").write_text(json.dumps({"text": " ", "page": ""}))
    woq("eval", packed, "--task", task, "--data", "a.jsonl").fails(2, cause)


def target_of(template, reply):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    engine = SimpleNamespace(tokenizer=tokenizer, max_context=128, stop_tokens={0})
    reference = SimpleNamespace(engine=engine, answers=lambda *_: [])
    turn = {"messages": [{"role": "user", "content": "Hi"}], "tools": None, "reply": reply}
    (passage,) = chat_fidelity.passages([turn], reference, tokenizer, EvalSettings(("chat_fidelity",)), None)
    return passage.record["target"]


@pytest.mark.parametrize("opening", ["<assistant>", "<assistant><think>"])
def test_a_tool_call_is_scored_however_the_template_opens_a_turn(opening):
    template = WITH_CALLS + "{% if add_generation_prompt %}" + opening + "{% endif %}"
    assert target_of(template, CALL) == "look_up()"


def test_a_template_that_drops_a_reply_is_refused():
    template = "{% for m in messages %}{{ m.content if m.role == 'user' }}<|endoftext|>{% endfor %}"
    with pytest.raises(woqtool.InputError, match="writes nothing"):
        target_of(template, {"role": "assistant", "content": "Hello"})
