"""`woq diagnose URL`, on a server with faults of known kinds."""

import copy

import pytest
import torch
import transformers

import woqtool
from tests import oracles

KEY = "sk-not-for-reports"


@pytest.fixture(scope="module")
def faulty(chatty_decoded):
    model = copy.deepcopy(chatty_decoded)
    model.model.layers[1].mlp.down_proj.weight.data[::8] = 0
    return model


@pytest.fixture
def diagnose(woq, deployed, chatty):
    return lambda *more: woq("diagnose", deployed.url, "--file", chatty.with_suffix(".gguf"), "--context", 512, *more)


def test_a_faithful_server_passes_however_much_the_file_loses(diagnose, deployed):
    result = diagnose("--json")
    figures = result.json["deployment"]
    assert result.code == 0 and result.json["passed"] and result.json["runtime"]["engine_version"] == "1.2.3"
    assert figures["runtime_kl"] < 1e-6 < figures["rounding_kl"] < figures["file_kl"] / 10
    assert figures["longest"] > 480 and figures["compared"] == figures["written"]
    lengths = [
        len(deployed.tokenizer.apply_chat_template(x["messages"], add_generation_prompt=True)["input_ids"])
        for x in deployed.requests
    ]
    assert {length % 8 for length in lengths} == set(range(8))


@pytest.mark.parametrize(
    ("pattern", "is_faulty"),
    [
        (None, lambda length, is_batched: True),
        ("only_in_batch", lambda length, is_batched: is_batched),
        ("only_some_prompts", lambda length, is_batched: length % 4 == 0),
        ("grows_with_position", lambda length, is_batched: length > 400),
    ],
)
def test_wrong_logits_are_located(diagnose, deployed, chatty_decoded, faulty, pattern, is_faulty):
    deployed.model_for = lambda *request: faulty if is_faulty(*request) else chatty_decoded
    deployed.pause = 0.02 if pattern == "only_in_batch" else 0
    result = diagnose("--json")
    assert result.code == 1 and [(x["stage"], x["pattern"]) for x in result.json["findings"]] == [("runtime", pattern)]


def test_another_file_is_named_even_if_it_is_better(diagnose, deployed, chatty):
    better = transformers.AutoModelForCausalLM.from_pretrained(chatty)
    deployed.model_for = lambda *_: better
    assert [x["pattern"] for x in diagnose("--json").json["findings"]] == ["another_file"]


@pytest.mark.parametrize(
    ("fault", "pattern"), [({"system": "Hi."}, "another_template"), ({"context": 300}, "truncation")]
)
def test_wrong_prompts_are_named(diagnose, deployed, fault, pattern):
    vars(deployed).update(fault)
    result = diagnose("--json")
    assert result.code == 1 and [x["pattern"] for x in result.json["findings"]] == [pattern]


def test_a_server_that_fails_for_good_exits_3_with_what_was_checked(diagnose, deployed, monkeypatch):
    monkeypatch.setenv("WOQ_TARGET_API_KEY", KEY)
    deployed.trouble = lambda count: 503 if count > 6 else None
    result = diagnose()
    text = " ".join(result.out.split())
    assert result.code == 3 and "Of 5 answers" in text and "No fault so far" in text and KEY not in text + result.err


@pytest.mark.parametrize(
    "reply",
    [
        ({"error": "The model produced output that does not match the expected format"}, 500),
        ({"choices": [{"message": {"content": ""}, "finish_reason": "length"}]},),
    ],
)
def test_long_answers_that_cannot_be_read_are_no_pass(woq, diagnose, deployed, chatty, reply):
    deployed.scripted = lambda body: reply if len(body["messages"][0]["content"]) > 500 else None
    result = diagnose("--json")
    assert result.code == 1 and result.json["gap"] and not result.json["findings"]
    woq("eval", deployed.url, "--source", chatty, "--task", "long_fidelity", "--context", 1024).fails(3, "be scored")


def test_a_checkpoint_can_be_the_file(woq, deployed, chatty):
    packed = woqtool.quantize(chatty).path
    model = oracles.dequantized_model(chatty, packed).to(torch.float32)
    deployed.model_for = lambda *_: model
    assert woq("diagnose", deployed.url, "--file", packed, "--context", 128).code == 0


def test_mistakes_are_told_before_any_answer(woq, deployed, chatty):
    woq("diagnose", deployed.url).fails(2, "--file")
    woq("diagnose", chatty.with_suffix(".gguf"), "--file", "a.gguf").fails(2, "server's URL")
    woq("diagnose", deployed.url, "--file", "absent.gguf").fails(2, "absent.gguf")
    assert not deployed.requests
