"""A GGUF keeps a source's MXFP4 experts. The oracles are llama.cpp's converter, llama.cpp and transformers."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import woqtool
from tests import families, ggufs, tiny

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    """Its down projections have rows of 256, which K-quants smaller than MXFP4 can hold."""
    yarn = {"rope_theta": 150_000.0, "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    changes = {"intermediate_size": 256, "head_dim": 64, "rope_parameters": families.YARN | yarn}
    folder = families.save("gpt-oss", tmp_path_factory.mktemp("oss") / "oss", **changes)
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), generator=random).byte()
        tensors[f"{name}_scales"] = torch.randint(119, 122, (experts, n, k // 32), generator=random).byte()
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def experts_of(path):
    return {x.name: x for x in gguf.GGUFReader(path).tensors if x.name.endswith("_exps.weight")}


@pytest.mark.parametrize(("kind", "method"), [("F16", "rtn"), ("Q4_K_M", "rtn"), ("Q4_0", "tuned")])
def test_the_experts_keep_their_values_and_the_file_is_sound(woq, oss, passages, kind, method):
    text = {"calibration": passages, "samples": 2, "seq_len": 32, "self_samples": 0}
    result = woqtool.quantize(oss, gguf_type=kind, method=method, **text if kind.startswith("Q4") else {})
    assert result.path.stat().st_size == result.file_bytes
    assert {tensor.tensor_type.name for tensor in experts_of(result.path).values()} == {"MXFP4"}
    stored, decoded = load_file(oss / "model.safetensors"), ggufs.decoded(result.path)
    parts = (stored[f"model.layers.1.mlp.experts.gate_up_proj_{part}"] for part in ("blocks", "scales"))
    expected = convert_moe_packed_tensors(*parts, dtype=torch.float32).transpose(1, 2)
    np.testing.assert_array_equal(decoded["blk.1.ffn_gate_exps.weight"], expected[:, ::2])
    np.testing.assert_array_equal(decoded["blk.1.ffn_up_exps.weight"], expected[:, 1::2])
    assert woq("diagnose", result.path, "--source", oss, "--engine", "torch").code == 0


@ggufs.needs_bindings
def test_llama_cpp_runs_it_as_the_source(woq, oss):
    path = woqtool.quantize(oss, gguf_type="F16").path
    assert woq("diagnose", path, "--source", oss).code == 0
    assert woqtool.evaluate(path, "fidelity", source=oss, limit=2, context=32).results["fidelity"]["kl"] < 0.01


@pytest.mark.peers
@pytest.mark.skipif(not SOURCE, reason="needs llama.cpp's source: set LLAMA_CPP_SOURCE")
def test_the_experts_have_the_converters_bytes(oss):
    subprocess.run([sys.executable, Path(families.__file__).with_name("convert.py"), SOURCE, oss], check=True)
    ours, theirs = experts_of(woqtool.quantize(oss, gguf_type="Q8_0").path), experts_of(oss.with_suffix(".theirs"))
    assert theirs and ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].tensor_type, ours[name].data.tobytes()) == (tensor.tensor_type, tensor.data.tobytes())


def test_experts_are_rounded_again_only_where_the_size_needs_it(woq, oss, passages):
    def types(**options):
        path = woqtool.quantize(oss, force=True, **options).path
        assert path.stat().st_size <= options.get("target_size", 10**9)
        return {tensor.tensor_type.name for tensor in experts_of(path).values()}

    assert types(gguf_type="Q3_K") == {"Q3_K", "MXFP4"}
    sized = {"gguf_type": "auto", "calibration": passages, "samples": 2, "seq_len": 32}
    assert types(target_size=woqtool.quantize(oss, "q.gguf", gguf_type="Q4_0").file_bytes, **sized) == {"MXFP4"}
    least = woqtool.quantize(oss, target_size="1GB", dry_run=True, **sized).details["reachable_bytes"][0]
    assert types(target_size=least, **sized) == {"IQ2_XXS", "MXFP4"}
    assert woq("diagnose", "packed.gguf", "--source", oss, "--engine", "torch").code == 0
