"""The block for multi-token prediction. The oracles are llama.cpp's converter and llama.cpp itself."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import woqtool
from tests import families, ggufs
from tests.sources.test_sources import edit_weights
from tests.storage.gguf.test_families import SOURCE, logits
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
def test_it_has_the_converters_tensors_and_keys(tmp_path):
    folders = [with_mtp(name, tmp_path / f"model{i}", fused) for i, (name, fused) in enumerate(CASES)]
    subprocess.run([sys.executable, Path(families.__file__).with_name("convert.py"), SOURCE, *folders], check=True)
    for folder in folders:
        ours = open_file(woqtool.quantize(folder, f"{folder}.gguf", gguf_type="F16").path)
        theirs = open_file(folder.with_suffix(".theirs"))
        assert ours.tensors.keys() == theirs.tensors.keys() > theirs.used_tensors()
        for tensor in theirs.tensors:
            np.testing.assert_allclose(ours.decode(tensor), theirs.decode(tensor), rtol=1e-3, atol=1e-7, err_msg=tensor)
        for key in ("block_count", "nextn_predict_layers", "attention.recurrent_layers"):
            assert ours.keys[f"{ours.architecture}.{key}"] == theirs.keys[f"{ours.architecture}.{key}"]


@pytest.mark.parametrize(("name", "fused"), CASES[1:])
@pytest.mark.parametrize("engine", ["native", pytest.param("llama.cpp", marks=ggufs.needs_bindings)])
def test_the_block_changes_no_logit(tmp_path, name, fused, engine):
    plain = woqtool.quantize(families.save(name, tmp_path / "plain"), "plain.gguf", gguf_type="Q8_0").path
    result = woqtool.quantize(with_mtp(name, tmp_path / "mtp", fused), gguf_type="Q8_0")
    file = open_file(result.path)
    assert result.file_bytes == result.path.stat().st_size
    assert {x.grid.name for name, x in file.tensors.items() if "eh_proj" in name} == {"Q8_0"}
    assert np.array_equal(logits(result.path, engine), logits(plain, engine))


@ggufs.needs_bindings
def test_a_size_counts_the_block_and_the_file_is_sound(woq, tmp_path):
    folder = with_mtp("qwen3.5-moe", tmp_path / "model")
    size = woqtool.quantize(folder, gguf_type="Q5_1", dry_run=True).file_bytes
    path = woqtool.quantize(folder, gguf_type="auto", target_size=size, method="quick").path
    assert 0.98 * size < path.stat().st_size <= size and any("nextn" in name for name in open_file(path).tensors)
    assert woq("diagnose", path, "--source", folder, "--json").json["findings"] == []


def test_an_incomplete_block_is_left_out_by_name(woq, tmp_path):
    folder = with_mtp("qwen3.5", tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors.pop("mtp.norm.weight"))
    assert "mtp.norm.weight" in woq("quantize", folder, "--gguf-type", "Q8_0").err
    file = open_file(tmp_path / "packed.gguf")
    assert file.used_tensors() == set(file.tensors) and "qwen35.nextn_predict_layers" not in file.keys
