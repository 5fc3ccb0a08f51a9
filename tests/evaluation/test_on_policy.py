"""chat_fidelity and long_fidelity on a server's own answers, against float64."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import woqtool
from tests import tiny
from woqtool.engines.remote.transcript import Transcript
from woqtool.evaluation.on_policy import likeliest
from woqtool.locations.locate import locate
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget

KEY = "sk-not-for-reports"


@torch.no_grad()
def pooled_kls(source, written):
    """Returns each token's KL over the server's top 20 and one pool, and whether both models pick the same token."""
    model, kls, agree = transformers.AutoModelForCausalLM.from_pretrained(source).double(), [], []
    for messages, tokens, rows in written:
        prompt = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        exact = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].softmax(-1)
        for reference, row in zip(exact, rows, strict=True):
            top = row.topk(20).indices
            p, q = (torch.cat([x[top], 1 - x[top].sum(0, keepdim=True)]) for x in (reference, row.double().exp()))
            kls.append(float((p * (p / q).log()).sum()))
            agree.append(reference.argmax() == row.argmax())
    return np.mean(kls), np.mean(agree)


@pytest.mark.parametrize("has_ids", [True, False])
def test_the_scores_are_those_of_the_servers_own_tokens(deployed, chatty, has_ids):
    deployed.has_ids, deployed.pause = has_ids, 0.02
    result = woqtool.evaluate(deployed.url, "chat_fidelity", source=chatty, limit=8)
    kl, top1 = pooled_kls(chatty, deployed.written[1:])
    assert result.results["chat_fidelity"]["kl"] == pytest.approx(kl, rel=0.03)
    assert result.results["chat_fidelity"]["top1"] == pytest.approx(top1)
    assert result.runtime["on_policy"] and result.runtime["top_logprobs"] == 20
    assert result.tested["chat_fidelity"]["tokens"] == 64 and result.tested["chat_fidelity"]["longest"] > 900


def test_a_wrong_template_is_a_loss_paired_by_prompt(woq, deployed, chatty):
    wrong = deployed.url.replace("/v1", "/wrong/v1")
    deployed.trouble = lambda count: setattr(deployed, "system", "Hi." if count > 7 else "")
    command = ("eval", deployed.url, "--baseline", wrong, "--source", chatty, "--task", "chat_fidelity", "--limit", 5)
    result = woq(*command, "--json", "--log-samples", "log.jsonl")
    assert result.json["intervals"]["chat_fidelity"]["kl"][1] < 0 and "other prompts" in result.err
    assert all(json.loads(line)["baseline"]["answer"] for line in Path("log.jsonl").read_text().splitlines())


@pytest.mark.parametrize(("most", "phrase"), [(0, "gives none"), (2, "only its top 2")])
def test_a_server_without_log_probabilities_is_told_apart_at_once(woq, deployed, chatty, most, phrase):
    deployed.most = most
    woq("eval", deployed.url, "--source", chatty, "--task", "chat_fidelity").fails(2, "log-probabilities", phrase)
    woq("diagnose", deployed.url, "--file", chatty.with_suffix(".gguf")).fails(2, "log-probabilities", phrase)
    assert len(deployed.requests) == 2


def test_a_server_that_keeps_failing_exits_3_with_the_finished_tasks(woq, deployed, chatty, monkeypatch):
    monkeypatch.setenv("WOQ_TARGET_API_KEY", KEY)
    deployed.trouble = lambda count: 429 if count == 2 or count > 5 else None
    tasks = ("--task", "chat_fidelity", "--task", "long_fidelity", "--limit", 2, "--context", 400)
    result = woq("eval", deployed.url, "--source", chatty, *tasks, "--json")
    assert result.code == 3 and "answered 1 of the" in result.json["error"] and KEY not in result.out + result.err
    assert result.json["passages"] == {"chat_fidelity": 2}


def test_long_fidelity_sees_a_server_that_cuts_long_prompts(deployed, chatty):
    sound = woqtool.evaluate(deployed.url, "long_fidelity", source=chatty)
    assert sound.results["long_fidelity"]["kl"] == pytest.approx(pooled_kls(chatty, deployed.written[1:])[0], rel=0.03)
    deployed.context = 300
    cut = woqtool.evaluate(deployed.url, "long_fidelity", source=chatty)
    assert [depth["to"] for depth in cut.kl_by_depth] == [256, 512, 1022]
    assert cut.kl_by_depth[0] == pytest.approx(sound.kl_by_depth[0])
    assert cut.kl_by_depth[2]["kl"] > 5 * sound.kl_by_depth[2]["kl"]


def test_the_reader_picks_the_hidden_tokens_that_it_would_have_written(chatty):
    engine = FloatTarget(locate(chatty)).load(RuntimeOptions())
    prompt = tiny.tokenizer().encode("The quick")
    written = engine.model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    candidates = [Transcript([first, *written[1:]], [{}, {1: 0.0}, {1: 0.0}]) for first in (5, written[0], 9)]
    assert likeliest(candidates, prompt, engine).tokens == written
