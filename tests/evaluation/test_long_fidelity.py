import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import woqtool
from tests import ggufs, tiny
from tests.chat_server import chat_model
from woqtool.engines.interface import HostScoring, OutsideEngine, spans
from woqtool.engines.torch import long_sequences
from woqtool.evaluation import long_fidelity
from woqtool.evaluation.batching import WHOLE
from woqtool.evaluation.divergence import Reference
from woqtool.evaluation.settings import EvalSettings
from woqtool.locations.locate import locate
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget


@pytest.mark.parametrize("engine", [pytest.param("llama.cpp", marks=ggufs.needs_bindings), "torch"])
def test_a_window_that_the_file_ignores_shows_only_past_it(engine):
    source = chat_model(Path("mistral"), "mistral", sliding_window=256)
    own = woqtool.quantize(source, gguf_type="F16", head_bits="none").path
    path = ggufs.rewrite(own, "long.gguf", {"llama.context_length": 1024})
    result = woqtool.evaluate(path, "long_fidelity", source=source, engine=engine)
    assert [(x["from"], x["to"], x["tokens"]) for x in result.kl_by_depth][::2] == [(0, 256, 256), (512, 1024, 512)]
    assert result.kl_by_depth[0]["kl"] < 1e-4 and result.kl_by_depth[2]["kl"] > 0.1
    mean = sum(depth["kl"] * depth["tokens"] for depth in result.kl_by_depth) / 1024
    assert result.results["long_fidelity"]["kl"] == pytest.approx(mean)
    assert result.results["long_fidelity"]["recall"] is None
    assert "float model finds none" in result.unmeasured["long_fidelity.recall"]


class Copier(OutsideEngine, HostScoring):
    """Predicts what followed the same twelve tokens earlier, within a window."""

    label, vocabulary, max_context, runtime = "copier", tiny.VOCABULARY, None, {}

    def __init__(self, window):
        self.window, self.tokenizer, self.texts = window, tiny.tokenizer(), set()

    def logits(self, hidden):
        rows = []
        for tokens, positions in spans(hidden):
            self.texts.add(text := "".join(map(chr, tokens)))
            for end in (position + 1 for position in positions):
                found = text.rfind(text[max(end - 12, 0) : end], max(end - self.window, 0), end - 1)
                rows.append(5 * np.eye(self.vocabulary, dtype=np.float32)[ord(text[found + 12]) if found >= 0 else 0])
        return np.array(rows)


def test_recall_counts_the_facts_within_reach_among_those_that_the_float_model_finds():
    def recall(window, float_window):
        engines, settings = (Copier(window), Reference(Copier(float_window))), EvalSettings(("long_fidelity",))
        scores = long_fidelity.measure(long_fidelity.read(None, None), *engines, settings, 2000, WHOLE)
        (tokens,) = engines[0].texts
        return scores.metrics["recall"].samples, tiny.tokenizer().decode(list(map(ord, tokens)))

    everything, text = recall(2000, 2000)
    facts = re.findall(r"The access code of the \w+ \w+ is \d{5}\.", text)
    assert everything.value == 1 and 4 < len(everything.totals) <= len(set(facts)) == len(facts) / 2
    assert 0 < recall(1300, 2000)[0].value < 1 and recall(400, 2000)[0].value == 0
    within = recall(1300, 1300)[0]
    assert within.value == 1 and len(within.totals) < len(everything.totals)


@pytest.mark.parametrize(
    ("family", "changes"), [("mistral", {"sliding_window": 20}), ("gemma2", {"sliding_window": 20}), ("mamba", {})]
)
def test_chunks_and_shared_prefixes_give_the_logits_of_one_pass(monkeypatch, family, changes):
    monkeypatch.setattr(long_sequences, "CHUNK", 16)
    source = tiny.save(family, Path("model"), **changes)
    engine, oracle = FloatTarget(locate(source)).load(RuntimeOptions()), transformers.AutoModelForCausalLM
    text = np.random.default_rng(0).integers(1, 300, 70).tolist()
    sequences, scored = [text, [*text[:50], 3, 4], text[:40], [5, *text[:10]]], [70, 1, 15, 0]
    with torch.no_grad():
        whole = [oracle.from_pretrained(source)(torch.tensor([x])).logits[0] for x in sequences]
    expected = torch.cat([rows[len(rows) - count :] for rows, count in zip(whole, scored, strict=True)])
    widths = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    hidden = engine.hidden(sequences, scored)
    assert family == "mamba" or (max(widths), sum(widths)) == (16, 70 + 2 + 15 + 11)
    assert np.allclose(engine.logits(hidden), expected, atol=1e-4)


def test_a_users_text_must_fill_the_context(woq, chatty):
    Path("short.txt").write_text("Too short.")
    command = ("eval", chatty.with_suffix(".gguf"), "--engine", "torch", "--task", "long_fidelity")
    woq(*command, "--data", "short.txt").fails(2, "longer text")
    woq(*command, "--context", 8).fails(2, "from 32")
