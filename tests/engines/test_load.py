import copy

import pytest
import torch
import transformers

import woqtool
from tests import oracles, tiny
from woqtool.engines.torch.engine import TorchEngine
from woqtool.engines.torch.loading import load_float
from woqtool.engines.torch.modules import QuantLinear
from woqtool.locations.locate import locate
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint

IDS = torch.randint(1, tiny.VOCABULARY, (2, 19), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_transformers(family, tmp_path):
    folder = tiny.save(family, tmp_path / "model")
    path = woqtool.quantize(folder).path
    oracle = oracles.dequantized_model(folder, path)
    expected = oracle(IDS).logits
    model = woqtool.load(path, compute="fp32")
    assert not any(isinstance(module, torch.nn.Linear | transformers.Conv1D) for module in model.modules())
    assert oracles.relative_error(model(IDS).logits, expected) < 1e-4
    greedy = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(IDS, **greedy), oracle.generate(IDS, **greedy))

    engine = TorchEngine.of_checkpoint(Checkpoint(path), RuntimeOptions(compute="fp32").resolve())
    logits = engine.logits(engine.hidden([IDS[0].tolist(), IDS[1, :7].tolist()], [2, 3]))
    assert oracles.relative_error(logits, torch.cat([expected[0, -2:], expected[1, 4:7]])) < 1e-4

    original = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)(IDS).logits
    for streamed in (False, True):
        reference = load_float(SourceModel(locate(folder)), streamed)
        assert oracles.relative_error(reference(IDS).logits, original) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 2, "scheme": "sym", "head_bits": 2, "scale_dtype": "fp16"},
        {"bits": 3, "group_size": 64, "head_bits": 3, "scale_dtype": "fp32"},
        {"bits": 4, "scheme": "sym", "sym_range": "restricted", "group_size": 128, "head_bits": "none"},
        {"bits": 8, "group_size": "channel", "head_bits": 4, "skip": ["*.0.mlp.*"]},
    ],
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_settings_on_odd_widths_match_transformers_on_every_isa(family, settings, tmp_path):
    widths = {"hidden_size": 72, "intermediate_size": 101} if family == "llama" else {"n_embd": 72, "n_inner": 101}
    folder = tiny.save(family, tmp_path / "model", **widths)
    path = woqtool.quantize(folder, **settings).path
    expected = oracles.dequantized_model(folder, path)(IDS).logits
    for isa in usable_isas():
        assert oracles.relative_error(woqtool.load(path, compute="fp32", isa=isa)(IDS).logits, expected) < 1e-4
        assert 1e-4 < oracles.relative_error(woqtool.load(path, isa=isa, threads=3)(IDS).logits, expected) < 0.1


@pytest.mark.parametrize("head_bits", [8, "none"])
def test_a_tied_pair_is_stored_once_and_stays_tied(head_bits, tmp_path):
    path = woqtool.quantize(tiny.save("gpt2", tmp_path / "model"), head_bits=head_bits).path
    assert not any("lm_head" in name for name in oracles.read(path)[0])
    model = woqtool.load(path)
    model.tie_weights()
    model = copy.deepcopy(model)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_auto_keeps_outliers_of_the_final_norm_out_of_int8(tmp_path):
    model = tiny.build("gpt2")
    model.transformer.ln_f.bias.data[::32] = 300
    model.transformer.wte.weight.data[:, ::32] = 0
    path = woqtool.quantize(tiny.save(model, tmp_path / "model")).path
    auto, int8, fp32 = (woqtool.load(path, compute=compute)(IDS).logits for compute in ("auto", "int8", "fp32"))
    assert oracles.relative_error(auto, fp32) < 0.05 < 0.3 < oracles.relative_error(int8, fp32)


def test_a_wrapper_has_its_language_model_quantized_and_its_towers_listed(woq, tmp_path):
    text = transformers.LlamaConfig(**tiny.COMMON | tiny.GROUPED)
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=0)
    folder = tiny.save(transformers.LlavaForConditionalGeneration(config), tmp_path / "model")
    summary = woq("quantize", folder, "--json").json
    assert all("language_model" in name or name == "lm_head" for name in summary["layers"])
    assert len(summary["layers"]) == 16
    assert any("vision_tower" in name for name in summary["float_matrices"])
    path = tmp_path / "packed.safetensors"
    oracle = oracles.dequantized_model(folder, path, transformers.AutoModelForImageTextToText)
    assert oracles.relative_error(woqtool.load(path, compute="fp32")(IDS).logits, oracle(IDS).logits) < 1e-4
    assert woq("eval", "--task", "fidelity", "--limit", 1, "--json").json["results"]["fidelity"]["kl"] < 0.2


def test_the_loaded_model_holds_no_float_matrix_and_will_not_be_half_saved(packed, tmp_path):
    model = woqtool.load(packed)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert isinstance(model.model.layers[0].mlp.up_proj, QuantLinear)
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    with pytest.raises(woqtool.InputError, match="woq export"):
        model.save_pretrained(tmp_path / "out")
