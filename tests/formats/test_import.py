import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import woqtool
from tests import oracles, tiny
from tests.formats.test_export import EXPERTS, IDS, assert_stock_transformers_loads
from woqtool.storage.checkpoint.reader import Checkpoint


def write_gptq(source, folder, bits=4, stored_as="gptq", declared=None, act_order=False, grid="asym"):
    """From the format's description alone. Returns each packed module's values."""
    model = safetensors.torch.load_file(source / "model.safetensors")
    tensors, expected, random = {}, {}, np.random.default_rng(0)
    for key, weight in model.items():
        name = key.removesuffix(".weight")
        if not name.endswith("_proj"):
            tensors[key] = weight
            continue
        order = random.permutation(weight.shape[1]) if act_order else np.arange(weight.shape[1])
        codes, scales, zeros = oracles.round_to_nearest(weight.numpy()[:, order], bits, 64, grid, "fp16")
        places = np.argsort(order)
        expected[name] = oracles.values(codes, scales, zeros, 64)[:, places].astype(np.float32)
        arrays = {
            "qweight": oracles.pack(codes[:, places], bits).T,
            "qzeros": oracles.pack(
                (zeros.T - (stored_as == "gptq")) % 2**bits if bits < 8 else zeros.T - np.uint8(stored_as == "gptq"),
                bits,
            ),
            "scales": scales.T,
            "g_idx": (places // 64).astype(np.int32),
            "bias": np.zeros(len(codes), np.float16),
        }
        tensors |= {f"{name}.{leaf}": torch.tensor(np.ascontiguousarray(array)) for leaf, array in arrays.items()}
    folder.mkdir()
    for file in source.glob("*.j*"):
        (folder / file.name).write_bytes(file.read_bytes())
    safetensors.torch.save_file(tensors, folder / "gptq_model-4bit-64g.safetensors")
    config = {"bits": bits, "group_size": 64, "desc_act": act_order, "checkpoint_format": declared or stored_as}
    (folder / "quantize_config.json").write_text(json.dumps(config))
    return expected


def assert_values(path, expected):
    checkpoint = Checkpoint(path)
    assert expected.keys() == checkpoint.layers.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.weight(name).dequantize(), values)


@pytest.fixture(scope="module")
def one_sided(tmp_path_factory):
    """It has groups that are all positive and all negative, whose zero points are the lowest and the highest."""
    model = tiny.build("llama", head_dim=32).requires_grad_(False)
    weight = model.model.layers[0].mlp.up_proj.weight
    weight[0], weight[1] = weight[0].abs(), -weight[1].abs()
    return tiny.save(model, tmp_path_factory.mktemp("sided") / "model")


@pytest.mark.parametrize(("bits", "stored_as"), [(2, "gptq"), (3, "gptq_v2"), (4, "gptq"), (8, "gptq_v2")])
def test_gptq_in_both_conventions(woq, one_sided, tmp_path, bits, stored_as):
    expected = write_gptq(one_sided, tmp_path / "é theirs", bits, stored_as)
    assert woq("import", "é theirs", "--json").json["format_version"] == 1
    assert_values("packed.safetensors", expected)
    assert woq("diagnose", "--source", one_sided, "--json").json["findings"] == []


def test_act_order_runs_is_diagnosed_and_exported_again(woq, llama, tmp_path):
    import transformers

    expected = write_gptq(llama, tmp_path / "theirs", act_order=True)
    assert woq("import", "theirs", "--json").json["format_version"] == 2
    assert_values("packed.safetensors", expected)
    reference = transformers.AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    for name, values in expected.items():
        reference.get_submodule(name).weight.copy_(torch.tensor(values))
    assert oracles.relative_error(woqtool.load(compute="fp32")(IDS).logits, reference(IDS).logits) < 1e-4
    assert "act-order" in woq("generate", "--prompt", "The", "--max-new-tokens", 2).err
    woq("diagnose").fails(2, "was imported", "--source")
    woq("diagnose", "--source", tiny.save("llama", tmp_path / "other", intermediate_size=64)).fails(2, "right --source")
    assert woq("diagnose", "--source", llama, "--json").json["findings"] == []
    (tmp_path / "r.yaml").write_text(
        f"model: {llama}\nvariants: [{{checkpoint: packed.safetensors}}]\n"
        "eval: {tasks: fidelity, limit: 2}\ngates: [{metric: fidelity.kl, max: 0.1}]\n"
    )
    assert woq("run", "r.yaml").code == 0
    woq("export", "--format", "gguf", "-o", "out").fails(2, "act-order")
    assert woq("export", "--format", "gptq", "-o", "out").code == 0
    assert_values(woqtool.import_checkpoint("out", "again").path, expected)


@pytest.mark.parametrize(("stored_as", "declared", "grid"), [("gptq_v2", "gptq", "asym"), ("gptq", "gptq_v2", "full")])
def test_the_wrong_zero_point_convention(woq, llama, tmp_path, stored_as, declared, grid):
    expected = write_gptq(llama, tmp_path / "theirs", 4, stored_as, declared, grid=grid)
    assert ("looks wrong" in woq("import", "theirs").err) == (grid == "full")
    result = woq("diagnose", "--source", llama, "--json")
    assert result.code == 1 and len(result.json["findings"]) == 14
    assert all(f"--gptq-format {stored_as}." in finding["message"] for finding in result.json["findings"])
    assert woq("import", "theirs", "--force", "--gptq-format", stored_as).code == 0
    assert_values("packed.safetensors", expected)


@pytest.mark.parametrize(
    ("format_name", "bits"),
    [("compressed-tensors", 3), ("compressed-tensors", 8), ("gptq", 2), ("gptq", 3), ("gptq", 8), ("awq", 4)],
)
def test_extreme_zero_points_survive_a_round_trip(one_sided, format_name, bits):
    path = woqtool.quantize(one_sided, bits=bits, head_bits="none", scale_dtype="fp16").path
    zeros = Checkpoint(path).weight("model.layers.0.mlp.up_proj").zeros
    assert (zeros[0] == 0).all() and (zeros[1] == 2**bits - 1).all()
    woqtool.export(path, "out", format=format_name)
    assert_values(woqtool.import_checkpoint("out", "again").path, oracles.dequantized(path))


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_moe"])
def test_conv1d_and_experts_survive_a_round_trip(family, tmp_path):
    source = tiny.save(family, tmp_path / "model", **EXPERTS.get(family, {}))
    woqtool.export(path := woqtool.quantize(source, head_bits="none").path, "out", format="gptq")
    woqtool.export(woqtool.import_checkpoint("out", "again").path, "dense", format="dense")
    assert_stock_transformers_loads("dense", source, path)


def test_other_writers_ways_with_zero_points(one_sided, tmp_path):
    expected = write_gptq(one_sided, tmp_path / "theirs", stored_as="gptq_v2")
    config, file = tmp_path / "theirs/quantize_config.json", next((tmp_path / "theirs").glob("*.safetensors"))
    tiny.edit_json(config, quant_method="auto-round", packing_format="auto_round:gptqmodel")
    assert_values(woqtool.import_checkpoint("theirs", "a").path, expected)
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({k: v - 0x11111111 if k.endswith("qzeros") else v for k, v in tensors.items()}, file)
    tiny.edit_json(config, quant_method="gptq", checkpoint_format="gptq", meta={"quantizer": ["gptqmodel:2.2.0"]})
    assert_values(woqtool.import_checkpoint("theirs", "b").path, expected)
    safetensors.torch.save_file(tensors | {"model.layers.0.mlp.act.scales": torch.full((160,), 2.0)}, file)
    with pytest.raises(woqtool.InputError, match="scales activations"):
        woqtool.import_checkpoint("theirs", "c")


def test_the_version_2_fixture_still_opens_whole():
    fixtures = Path(__file__).parent.parent / "fixtures"
    checkpoint, recorded = Checkpoint(fixtures / "v2.safetensors"), json.loads((fixtures / "v2.json").read_text())
    assert checkpoint.format_version == 2 and not checkpoint.damaged_tensors()
    logits = woqtool.load(checkpoint.path, compute="fp32")(torch.tensor([recorded["tokens"]])).logits[0, -1]
    assert (
        oracles.relative_error(logits[:16], recorded["logits"]) < 1e-4
    )  # by transformers, from the GPTQ file's values


def test_old_compressed_tensors_with_ten_codes_a_word(tmp_path):
    source = tiny.save("llama", tmp_path / "model", hidden_size=192, intermediate_size=192, num_key_value_heads=4)
    woqtool.export(path := woqtool.quantize(source, bits=3, head_bits="none").path, "out", format="compressed-tensors")
    tensors = safetensors.torch.load((tmp_path / "out/model.safetensors").read_bytes())
    for name in [name for name in tensors if name.endswith("_packed")]:
        codes = np.pad(oracles.unpack(tensors[name].numpy(), 3, 192), ((0, 0), (0, 8))).reshape(192, 20, 10)
        tensors[name] = torch.tensor(codes @ 8 ** np.arange(10)).int()
        points = name.replace("_packed", "_zero_point")
        tensors[points] = (
            torch.tensor(oracles.unpack(tensors[points].numpy().T, 3, 192).T - 4).to(torch.int8).contiguous()
        )
    safetensors.torch.save_file(tensors, "out/model.safetensors")
    assert_values(woqtool.import_checkpoint("out", "again").path, oracles.dequantized(path))


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        (None, "float model"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"input_activations": {"num_bits": 8}}}},
            "only weights",
        ),
        ({"quant_method": "auto-round", "rotation_config": {"backend": "x"}}, "rotate"),
        ({"quant_method": "awq"}, "qweight"),
    ],
)
def test_what_cannot_be_imported(woq, packed, tmp_path, config, phrase):
    woqtool.export(packed, "theirs", format="gptq")
    (tmp_path / "theirs/quantize_config.json").unlink()
    tiny.edit_json(tmp_path / "theirs/config.json", quantization_config=config)
    woq("import", "theirs").fails(2, phrase)
    assert not (tmp_path / "packed.safetensors").exists()
    woq("import", "theirs", "-o", "theirs/model.safetensors", "--force").fails(2, "own files")
