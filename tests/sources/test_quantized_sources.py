"""Sources that are published only in FP8, or by bitsandbytes. Each must give the checkpoint of its decoded weights."""

import shutil

import pytest
import safetensors.torch
import torch
import transformers

import woqtool
from tests import oracles, tiny

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def as_exponent(scales):
    return (scales.log2() + 127).byte()


# The declaration, the scale's suffix, the block (0 for a whole side), how the scale is stored, and the codes' type.
LAYOUTS = {
    "blocks, the last short": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        "_scale_inv",
        (64, 64),
        None,
        E4M3,
    ),
    "blocks of 128, undeclared": ({"quant_method": "fp8"}, "_scale_inv", (128, 128), torch.Tensor.bfloat16, E4M3),
    "a tensor, as Mistral's": ({"quant_method": "fp8"}, "_scale_inv", (0, 0), torch.squeeze, E4M3),
    "a tensor, as AutoFP8's": ({"quant_method": "fp8"}, "_scale", (0, 0), torch.flatten, E5M2),
    "rows, as fbgemm's": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 0), None, E4M3),
    "rows, as Quark's": ({"quant_method": "quark"}, "_scale", (1, 0), torch.flatten, torch.float8_e4m3fnuz),
    "compressed-tensors' blocks": (compressed(block_structure=[32, 64]), "_scale", (32, 64), None, E4M3),
    "MXFP8": (compressed(group_size=32), "_scale", (1, 32), as_exponent, E4M3),
    "ModelOpt's blocks": (None, "_scale", (16, 32), lambda s: s[:, None, :, None], E4M3),
}


def with_weights(source, name, tensors, declared=None):
    folder = shutil.copytree(source, source.parent / name)
    safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    if declared:
        tiny.edit_json(folder / "config.json", quantization_config=declared)
    return folder


def in_fp8(source, layout):
    declared, suffix, block, store, dtype = LAYOUTS[layout]
    stored = safetensors.torch.load((source / "model.safetensors").read_bytes())
    decoded = dict(stored)
    for name in [name for name in decoded if name.endswith("_proj.weight")]:
        (n, k), weight = decoded[name].shape, decoded[name]
        rows, columns = block[0] or n, block[1] or k
        scales = 2.0 ** torch.randint(-9, -6, (-(-n // rows), -(-k // columns)))
        scales = scales if store is as_exponent else (scales * (1 + torch.rand_like(scales))).bfloat16().float()
        each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
        codes = (weight / each).clamp(-200, 200).to(dtype)
        stored |= {name: codes, name + suffix: store(scales) if store else scales}
        stored[name.replace(".weight", ".input_scale")] = torch.ones(())
        decoded[name] = codes.float() * each
    return with_weights(source, "fp8", stored, declared), with_weights(source, "decoded", decoded)


def assert_same_checkpoint(folder, expected):
    (found, metadata), (wanted, _) = (
        oracles.read(woqtool.quantize(f, f"{f.name}.out").path) for f in (folder, expected)
    )
    assert found.keys() == wanted.keys() and not metadata["ignored"]
    assert all(torch.equal(found[name], wanted[name]) for name in found if name != "woq.files.config.json")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8(woq, tmp_path, layout):
    assert_same_checkpoint(*in_fp8(tiny.save("qwen2", tmp_path / "model"), layout))
    assert woq("eval", "fp8.out", "--task", "fidelity", "--limit", 1).code == 0


def test_fp8_experts_are_decoded_before_they_are_stacked_and_export_as_floats(tmp_path):
    source = tiny.save("qwen3_moe", tmp_path / "model", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96)
    assert_same_checkpoint(*in_fp8(source, "blocks, the last short"))
    woqtool.export("fp8.out", "dense", format="dense")
    assert not hasattr(transformers.AutoConfig.from_pretrained("dense"), "quantization_config")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda t, name: t.pop(f"{name}.weight_scale_inv"), "scale is missing"),
        (lambda t, name: t.update({f"{name}.weight_scale_inv": torch.ones(7, 7)}), "fit no blocks"),
        (lambda t, name: t.update({f"{name}.pre_quant_scale": torch.ones(96)}), "pre_quant_scale"),
    ],
)
def test_fp8_that_would_decode_wrongly_is_refused(woq, tmp_path, change, phrase):
    folder, _ = in_fp8(tiny.save("llama", tmp_path / "model"), "blocks, the last short")
    woq("import", folder).fails(2, f"woq quantize {folder}")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors, "model.layers.0.self_attn.q_proj")
    woq("quantize", with_weights(folder, "changed", tensors)).fails(2, phrase)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True},
    ],
)
def test_bitsandbytes_is_decoded_as_it_decodes_itself(woq, llama, tmp_path, options):
    from woqtool.locations.locate import locate
    from woqtool.sources.source import SourceModel

    settings = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, quantization_config=settings, device_map="cpu")
    source = SourceModel(locate(tiny.save(model, tmp_path / "bnb")))
    expected = model.dequantize(torch.float32).state_dict()
    assert source.specs.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(torch.from_numpy(source.read(name)), values.float(), rtol=1e-5, atol=1e-7)
    assert woq("quantize", "bnb").code == 0
