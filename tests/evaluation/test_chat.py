"""chat_fidelity against transformers in float64, and what a chat template does to lm-eval's tasks."""

import json
import shutil
from dataclasses import astuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import woqtool
from tests import oracles, tiny
from tests.audit.test_audit import with_template
from woqtool.evaluation import chat_fidelity
from woqtool.evaluation.harness_model import HarnessModel
from woqtool.evaluation.settings import EvalSettings

TEXTS = [text[:40] for text in tiny.sentences(4)]
CONVERSATION = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, TEXTS, strict=True)]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def kl_on(llama, packed, prompt, answer):
    models = transformers.AutoModelForCausalLM.from_pretrained(llama), oracles.dequantized_model(llama, packed)
    ids = torch.tensor([prompt + answer[:-1]])
    exact, ours = (model.double()(ids).logits[0, len(prompt) - 1 :].log_softmax(1).detach() for model in models)
    return float((exact.exp() * (exact - ours)).sum(1).mean())


def test_each_of_the_assistants_turns_is_scored(woq, llama, packed):
    Path("a.jsonl").write_text(json.dumps({"messages": CONVERSATION[:2]}) + "\n" + json.dumps({"prompt": TEXTS[2]}))
    options = ("--data", "a.jsonl", "--compute", "fp32", "--log-samples", "log.jsonl")
    assert woq("eval", packed, "--task", "chat_fidelity", *options).code == 0
    given, written = lines("log.jsonl")
    encode = tiny.tokenizer().encode
    first, second = (encode(f"<user>{text}\n<assistant>") for text in (TEXTS[0], TEXTS[2]))
    assert given["kl"] == pytest.approx(kl_on(llama, packed, first, encode(TEXTS[1] + "\n")), rel=1e-3)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    answer = model.generate(torch.tensor([second]), max_new_tokens=64, do_sample=False)[0, len(second) :].tolist()
    assert written["kl"] == pytest.approx(kl_on(llama, packed, second, answer), rel=1e-3)
    Path("a.jsonl").write_text(json.dumps({"messages": CONVERSATION}))
    assert woqtool.evaluate(packed, "chat_fidelity", data="a.jsonl").passages == {"chat_fidelity": 2}


def test_a_special_token_in_the_data_stays_text_on_both_sides():
    tokenizer, said = tiny.tokenizer(), "a<|endoftext|>b"
    engine = SimpleNamespace(tokenizer=tokenizer, max_context=128, stop_tokens={0})
    reference = SimpleNamespace(engine=engine, answers=lambda *_: [])
    question, reply = ({"role": role, "content": said} for role in ("user", "assistant"))
    turns, settings = [{"messages": [question], "tools": None, "reply": reply}], EvalSettings(("chat_fidelity",))
    (passage,) = chat_fidelity.passages(turns, reference, tiny.tokenizer(), settings, None)
    prompt, answer = (tokenizer.encode(x, split_special_tokens=True) for x in (f"<user>{said}\n<assistant>", said))
    assert astuple(passage)[:2] == (prompt + answer, prompt + answer) and passage.record["target"] == f"{said}\n"


def test_a_wrong_template_shows_in_the_score_and_in_the_answers(woq, llama, packed):
    wrong = with_template(packed, "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}")
    result = woqtool.evaluate(wrong, "chat_fidelity", source=llama, baseline=packed, limit=6)
    low, high = result.intervals["chat_fidelity"]["kl"]
    assert result.baseline.results["chat_fidelity"]["kl"] < low < result.difference["chat_fidelity"]["kl"] < high
    recipe = {
        "model": str(llama),
        "variants": [{"checkpoint": str(wrong)}],
        "eval": {"tasks": "chat_fidelity", "limit": 6},
    }
    Path("r.yaml").write_text(json.dumps(recipe | {"gates": [{"metric": "chat_fidelity.kl", "max": 99}]}))
    (variant,) = woq("run", "r.yaml", "--json").json["variants"]
    assert variant["results"] == result.results and len(variant["answers"]) == len(variant["moved"]) == 3
    worst = variant["answers"][0]
    generated = woqtool.Generator(wrong).generate(worst["prompt"], chat=True, max_new_tokens=8, temperature=0).text
    assert worst["answer"].startswith(" ".join(generated.split())[:4]) and worst["baseline"] != worst["answer"]


def test_the_prompts_that_ship_and_a_model_without_a_template(woq, llama, tmp_path):
    turns = chat_fidelity.read(None, None)
    assert len({json.dumps(turn) for turn in turns}) == 50 and any(turn["tools"] for turn in turns)
    (shutil.copytree(llama, tmp_path / "model") / "chat_template.jinja").unlink()
    woq("eval", woqtool.quantize("model").path, "--task", "chat_fidelity").fails(2, "chat template", "task fidelity")


def test_limits_by_task_and_a_log_that_replaces_nothing_else(woq, packed, passages):
    arguments = ("eval", packed, "--task", "fidelity,lambada_openai", "--data", f"lambada_openai={passages}")
    result = woq(*arguments, "--limit", 2, "--limit", "lambada_openai=5", "--log-samples", "log", "--json").json
    assert result["passages"] == {"fidelity": 2, "lambada_openai": 5}
    logged = [line for line in lines("log") if line["task"] == "lambada_openai"]
    assert [line["prompt"] + line["target"] for line in logged] == tiny.sentences(5)
    mean = torch.tensor([line["perplexity"] for line in logged], dtype=torch.float64).log().mean().exp()
    assert float(mean) == pytest.approx(result["results"]["lambada_openai"]["perplexity"])
    assert woq(*arguments, "--limit", 1, "--log-samples", "log").code == 0
    woq(*arguments, "--log-samples", passages).fails(2, "no record", "--log-samples")
    woq(*arguments, "--limit", "piqa=3").fails(2, "piqa")
    woq(*arguments, "--limit", "fidelity=0").fails(2, "--limit")


class Scripted:
    """An engine that writes one text, whatever it is asked."""

    label, max_context, stop_tokens = "scripted", 500, frozenset([0])

    def __init__(self, text, bos=False):
        self.tokenizer = tiny.tokenizer(bos)
        self._tokens = [*self.tokenizer.encode(text, add_special_tokens=False), 0]

    def generate(self, prompts, decoding):
        starts = (self._tokens[:count] for count in range(1, decoding.max_new_tokens + 1))
        return [next(tokens for tokens in starts if decoding.done(0, tokens))]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("Q", "<think>a\n\nb</think>\n\n42\n\nc"), ("Q<think>\n", "a\n\nb</think>42"), ("Q", "42\n\nc")],
)
def test_thinking_is_stripped_and_stops_nothing(prompt, text):
    model = HarnessModel(Scripted(text), "task", None, EvalSettings(("task",), chat=True))
    assert model.generate_until([SimpleNamespace(args=(prompt, {"until": ["\n\n"]}))]) == ["42"]


@pytest.mark.parametrize("start", ["", "<|endoftext|>", "\n<|endoftext|>"])
def test_a_prompt_has_one_bos(start):
    model = HarnessModel(Scripted("", bos=True), "task", None, EvalSettings(("task",), chat=True))
    assert model.tok_encode(f"{start}<user>Hi").count(0) == 1


def test_the_date_is_pinned_and_thinking_follows_the_flag(woq, packed, passages):
    path = with_template(packed, "{{ strftime_now('%Y') }} {{ enable_thinking }} " + tiny.CHAT_TEMPLATE)
    arguments = ("--task", "lambada_openai", "--data", passages, "--limit", 1, "--chat", "--log-samples", "log")
    for flag, start in (
        ((), "2025  <user>"),
        (("--thinking", "off"), "2025 False"),
        (("--thinking", "ON"), "2025 True"),
    ):
        assert woq("eval", path, *arguments, *flag).code == 0
        assert lines("log")[0]["prompt"].startswith(start)
