import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import oracles, tiny
from woqtool.engines.torch import engine as torch_engine
from woqtool.evaluation import batching
from woqtool.evaluation.fidelity import default_text, make_windows


@pytest.mark.parametrize("streamed", [False, True])
def test_fidelity_matches_its_definition_in_float64(llama, packed, monkeypatch, streamed):
    monkeypatch.setattr(batching, "LOGITS_PER_CHUNK", 1)
    monkeypatch.setattr(torch_engine, "RESIDENT_REFERENCE_BYTES", 0 if streamed else 10**9)
    ours = woqtool.evaluate(packed, "fidelity", limit=5, context=50, batch_size=2, compute="fp32").results["fidelity"]
    ids = torch.tensor(tiny.tokenizer().encode(default_text())[:250]).view(5, 50)
    models = transformers.AutoModelForCausalLM.from_pretrained(llama), oracles.dequantized_model(llama, packed)
    reference, quantized = (model(ids).logits.detach().double().log_softmax(-1) for model in models)
    kl = (reference.exp() * (reference - quantized)).sum(-1)
    assert ours["kl"] == pytest.approx(kl.mean().item(), rel=1e-3)
    assert ours["kl_stderr"] == pytest.approx(kl.mean(1).std().item() / 5**0.5, rel=1e-2)
    assert ours["kl_p99"] == pytest.approx(kl.quantile(0.99).item(), rel=1e-3)
    assert ours["top1"] == (reference.argmax(-1) == quantized.argmax(-1)).double().mean().item()


def test_a_float_model_is_faithful_to_itself(llama):
    scores = woqtool.evaluate(llama, "fidelity", limit=2).results["fidelity"]
    assert (scores["kl"], scores["top1"]) == (0, 1)


@given(st.integers(2, 300), st.none() | st.integers(1, 30), st.booleans())
def test_windows_cut_the_texts_own_tokens(size, limit, bos):
    tokenizer = tiny.tokenizer(bos)
    windows = make_windows(default_text(), tokenizer, size, limit)
    assert all(len(window) == size for window in windows[:-1])
    assert all((window[0] == 0) == bos for window in windows)
    tokens = tokenizer.encode(default_text(), add_special_tokens=False)
    assert [token for window in windows for token in window[bos:]] == tokens[: limit and limit * (size - bos)]


def test_the_source_must_be_found_and_be_the_same(woq, llama, packed, tmp_path):
    shutil.copy(packed, tmp_path / "packed.safetensors")
    fidelity = ("eval", "--task", "fidelity", "--limit", 1)
    woq(*fidelity).fails(2, "'llama'", "--source")
    woq(*fidelity, "--source", tiny.save("llama", tmp_path / "other", seed=1)).fails(2, "fingerprint differs")
    renamed = shutil.copytree(llama, tmp_path / "renamed")
    assert woq(*fidelity, "--source", renamed).code == 0
    tiny.edit_json(renamed / "config.json", rms_norm_eps=0.1)
    woq(*fidelity, "--source", renamed).fails(2, "fingerprint differs")
