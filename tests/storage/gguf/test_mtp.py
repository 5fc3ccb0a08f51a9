"""The block for multi-token prediction. The oracle is llama.cpp's converter."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import woqtool
from tests import families, ggufs, oracles
from tests.gate.test_ship import write_recipe
from tests.sources.test_sources import edit_weights
from tests.storage.gguf.test_families import SOURCE
from woqtool.storage.gguf.locate import open_file

CASES = [("qwen3.5", False), ("qwen3.5, wrapped", False), ("qwen3.5-moe", False), ("qwen3.5-moe", True)]


def with_mtp(name, folder, fused=False):
    """Saves a model with a random block that is shaped like its attention blocks, as the published ones are."""
    families.save(name, folder)
    model = families.auto_class(name).from_pretrained(folder)
    width = model.config.get_text_config().hidden_size
    like = next(key for key in model.state_dict() if "q_proj" in key).partition("self_attn")[0]
    shapes = {key.replace(like, "layers.0."): x.shape for key, x in model.state_dict().items() if key.startswith(like)}
    if (stack := shapes.get("layers.0.mlp.experts.down_proj")) and not fused:
        shapes = {key: shape for key, shape in shapes.items() if not re.search(r"\.experts\.", key)}
        for expert in range(stack[0]):
            for part, shape in (("gate", stack[:0:-1]), ("up", stack[:0:-1]), ("down", stack[1:])):
                shapes[f"layers.0.mlp.experts.{expert}.{part}_proj.weight"] = shape
    shapes["fc.weight"] = (width, 2 * width)
    shapes |= {f"{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    block = {f"mtp.{key}": (0.05 * torch.randn(shape)).half().float() for key, shape in shapes.items()}
    edit_weights(folder, lambda tensors: tensors.update(block))
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.peers
@pytest.mark.skipif(not SOURCE, reason="needs llama.cpp's source: set LLAMA_CPP_SOURCE")
def test_it_has_the_converters_tensors_and_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("woqtool.pipeline.gguf_plan.MTP_SETTINGS", {"gguf_type": "Q8_0"})
    folders = [with_mtp(name, tmp_path / f"model{i}", fused) for i, (name, fused) in enumerate(CASES)]
    subprocess.run([sys.executable, Path(families.__file__).with_name("convert.py"), SOURCE, *folders], check=True)
    for folder in folders:
        woqtool.quantize(folder, "m.gguf", gguf_type="Q8_0", force=True)
        ours, theirs = open_file(tmp_path / "mtp-m.gguf"), open_file(folder.with_suffix(".theirs"))
        assert ours.tensors.keys() == theirs.tensors.keys() > theirs.used_tensors()
        for tensor in theirs.tensors:
            allowed = 0.01 if tensor in ours.layers else 1e-6
            assert oracles.relative_error(ours.decode(tensor), theirs.decode(tensor)) < allowed, tensor
        for key in ("block_count", "nextn_predict_layers", "attention.recurrent_layers"):
            assert ours.keys[f"{ours.architecture}.{key}"] == theirs.keys[f"{ours.architecture}.{key}"]


@pytest.mark.parametrize(("name", "fused"), CASES[1:])
def test_the_block_gets_a_file_of_its_own(woq, tmp_path, name, fused):
    plain = open_file(woqtool.quantize(families.save(name, tmp_path / "plain"), "plain.gguf", gguf_type="Q8_0").path)
    command = ("quantize", with_mtp(name, tmp_path / "m", fused), "--gguf-type", "Q8_0,Q5_0", "-o", "out")
    assert "mtp-m.gguf" in woq(*command).err
    model, block = (open_file(tmp_path / "out" / name) for name in ("m-Q8_0.gguf", "mtp-m.gguf"))
    assert model.checksums == plain.checksums and "blk.4.nextn.eh_proj.weight" in block.tensors
    block.verify()
    for path in Path("out").glob("m-*"):
        path.unlink()
    woq(*command).fails(2, "mtp-m.gguf")


@ggufs.needs_bindings
def test_it_ships(woq, tmp_path):
    with_mtp("qwen3.5", tmp_path / "m")
    recipe = write_recipe(model="./m", variants=[{"gguf_type": "Q8_0"}, {"gguf_type": "F16"}], ship="out")
    assert woq("run", recipe).code == 0
    digest = hashlib.sha256(Path("out/mtp-m.gguf").read_bytes()).hexdigest()
    assert f"{digest}  mtp-m.gguf" in Path("out/SHA256SUMS").read_text()
    assert "-md mtp-m.gguf --spec-type draft-mtp" in Path("out/README.md").read_text()


def test_an_incomplete_block_is_left_out_by_name(woq, tmp_path):
    folder = with_mtp("qwen3.5", tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors.pop("mtp.norm.weight"))
    assert "mtp.norm.weight" in woq("quantize", folder, "--gguf-type", "Q8_0").err
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["packed.gguf"]


def test_a_nan_in_the_block_is_found_before_calibration(woq, tmp_path):
    folder = with_mtp("qwen3.5", tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors["mtp.fc.weight"].fill_(float("nan")))
    result = woq("quantize", folder, "--gguf-type", "Q8_0", "--method", "quick")
    result.fails(2, "mtp.fc")
    assert "Block 1" not in result.err
