"""Configs as they are published. The oracle is transformers, on the same folder."""

import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import woqtool
from tests import oracles, tiny
from woqtool.base.errors import Unsupported
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.families.decoder import interpret
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.assets import Assets
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.settings import describe

TOKENS = list(range(5, 105))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 10000.0}


def logits(path, tokens=TOKENS, **options):
    engine = load_checkpoint_engine(Checkpoint(path), RuntimeOptions(**options))
    return engine.logits(engine.hidden([tokens], [len(tokens)])), engine.runtime["engine"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt2", {"n_special": 0, "predict_special_tokens": True, "torchscript": False}),
        ("llama", {"partial_rotary_factor": 1.0, "our_team": {"run": 7}, "rope_interleaved": True, "is_causal": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 1.0, "rope_theta": 1e4, "finetuned": True}}),
        ("llama", {"quantization": {"planned": "int4"}, "auto_map": {"AutoModelForTokenClassification": "a.B"}}),
        ("mistral", {"attention_bias": True, "pad_to_multiple_of": 8}),
        ("qwen2", {"use_flash_attn": True, "max_length": 9, "seq_length": 4096}),
    ],
)
def test_a_key_that_changes_nothing_changes_nothing(tmp_path, family, keys):
    folder = tiny.save(family, tmp_path / "model")
    expected, _ = logits(woqtool.quantize(folder, "plain.safetensors").path)
    tiny.edit_json(folder / "config.json", **keys)
    found, engine = logits(path := woqtool.quantize(folder).path)
    assert engine == "native" and np.array_equal(found, expected)
    assert woqtool.export(path, "out.gguf", format="gguf").exact


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"a_note": 1, "is_causal": False}, "is_causal"),
        ({"sliding_window": 8}, "sliding_window"),  # which only Llama's cache reads
        ({"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}}, "mscale"),
    ],
)
def test_a_key_that_matters_is_never_dropped(woq, llama, keys, named):
    tiny.edit_json(shutil.copytree(llama, llama.cwd() / "model") / "config.json", **keys)
    assert logits(woqtool.quantize("model").path)[1] == "torch"
    woq("export", "--format", "gguf", "-o", "out.gguf").fails(2, named)


def test_yarn_extends_the_context_on_both_engines_and_in_gguf(woq, tmp_path):
    folder = tiny.save("qwen2", tmp_path / "model", rope_parameters=YARN | {"beta_fast": 32, "beta_slow": 1})
    path, tokens = woqtool.quantize(folder).path, TOKENS * 5
    expected = oracles.dequantized_model(folder, path)(torch.tensor([tokens])).logits[0].detach()
    for engine in ("native", "torch"):
        np.testing.assert_allclose(
            logits(path, tokens, engine=engine, compute="fp32", context=512)[0], expected, atol=2e-3
        )
        woq("generate", "--prompt", "a", "--engine", engine, "--context", 513).fails(2, "at most 512")
    woqtool.export(path, "out.gguf", format="gguf")
    assert gguf.GGUFReader("out.gguf").fields["qwen2.context_length"].contents() == 512


@pytest.mark.parametrize("same", [True, False])
def test_a_head_that_the_config_ties_is_used_as_transformers_uses_it(woq, llama, tmp_path, same):
    folder = shutil.copytree(llama, tmp_path / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][200] *= 1 if same else -3
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert ("weights of its own" in woq("quantize", folder, "--bits", 8, "--head-bits", "none").err) != same
    assert ("lm_head.weight" in Checkpoint("packed.safetensors").floats) != same
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0].detach()
    for engine in ("native", "torch"):
        np.testing.assert_allclose(logits("packed.safetensors", engine=engine)[0], expected, atol=0.3)
    assert woq("eval", "--task", "fidelity", "--limit", 1).code == 0


@pytest.mark.parametrize("gain", [2.0**17, 2.0**40, 2.0**-24])
@pytest.mark.parametrize(("scaled", "undone"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_keys_and_values_beyond_fp16_give_the_same_logits(packed, tmp_path, gain, scaled, undone):
    model = tiny.build("llama", max_position_embeddings=512)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= {scaled: gain, undone: 1 / gain}.get(name.split(".")[-2], 1)
    path = woqtool.quantize(tiny.save(model, tmp_path / "model")).path
    engine, tokens = load_checkpoint_engine(Checkpoint(path), RuntimeOptions()), TOKENS * 2
    expected, _ = logits(path, tokens, compute="fp32")
    np.testing.assert_allclose(found := logits(path, tokens)[0], expected, atol=0.15)
    shared = engine.logits(engine.hidden([tokens, [*tokens[:-1], 1]], [2, 2]))  # through a copy of the cache
    np.testing.assert_array_equal(shared[:2], found[-2:])


@pytest.mark.parametrize("rope", [7, "yarn", [1], {"rope_type": []}, {"full_attention": 7}])
def test_a_malformed_config_has_no_gguf_and_no_native_decoder(rope):
    config = Assets({"config.json": b'{"model_type": "llama"}'}, "model").resolved_config | {"rope_parameters": rope}
    for read in (describe, interpret):
        with pytest.raises(Unsupported):
            read(config)
