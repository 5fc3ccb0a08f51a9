"""Weights at the ends of fp16's range give a file that passes the audit, or an error that names their layer."""

from pathlib import Path

import pytest
import torch

import woqtool
from tests import ggufs, tiny
from woqtool.audit.gguf.audit import GgufAuditor
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_target

LAYER = "model.layers.1.mlp.down_proj"


def scaled(factor):
    model = tiny.build("llama", initializer_range=0.05).requires_grad_(False)
    model.get_submodule(LAYER).weight *= factor
    return tiny.save(model, Path("model"))


def weight_findings(path, source):
    return GgufAuditor(open_target(path).file, open_target(source).model, RuntimeOptions()).weight_findings()


@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_a_layer_out_of_range_is_refused_by_name_before_any_block_is_solved(woq, factor):
    source = scaled(factor)
    for method in ("rtn", "quick", "gptq", "tuned"):
        for grid in (("--gguf-type", "Q4_0"), ("--gguf-type", "F16"), ("--scale-dtype", "fp16")):
            (result := woq("quantize", source, "--method", method, *grid)).fails(2, LAYER, "--skip")
            assert "Block 1" not in result.err and not list(Path().glob("packed.*"))
    woqtool.export(woqtool.quantize(source, skip=LAYER).path, "out.gguf", format="gguf")
    expected = open_target(source).model.read(f"{LAYER}.weight")
    assert (ggufs.decoded("out.gguf")["blk.1.ffn_down.weight"] == expected).all()


def test_a_layer_that_f16_holds_can_be_skipped(woq):
    source = scaled(1e-4)
    woq("quantize", source, "--gguf-type", "Q8_0").fails(2, f"--skip {LAYER}")
    assert weight_findings(woqtool.quantize(source, gguf_type="Q8_0", skip=LAYER).path, source) == []


@pytest.mark.parametrize("method", ["rtn", "tuned"])
def test_small_weights_that_the_type_holds_are_sound(passages, method):
    source, text = scaled(1e-5), {"calibration": passages, "samples": 2, "seq_len": 32, "self_samples": 0}
    path = woqtool.quantize(source, gguf_type="Q4_0", method=method, **text if method == "tuned" else {}).path
    assert weight_findings(path, source) == []


@pytest.mark.parametrize("factor", [1e-4, 1e-7])
def test_a_dead_expert_is_no_fault(factor):
    model = tiny.build("mixtral", initializer_range=0.05).requires_grad_(False)
    model.model.layers[1].mlp.experts.down_proj[0] *= factor
    source = tiny.save(model, Path("model"))
    path = woqtool.quantize(source, gguf_type="Q8_0").path
    stored = torch.tensor(ggufs.decoded(path)["blk.1.ffn_down_exps.weight"][0])
    assert (stored - model.model.layers[1].mlp.experts.down_proj[0]).abs().max() < 1e-5
    assert weight_findings(path, source) == []


@pytest.mark.parametrize("live", [64, 8])
def test_nearly_dead_neurons_do_not_grow_to_make_up_for_the_live_ones(passages, live):
    model = tiny.build("llama", hidden_size=256, intermediate_size=256, initializer_range=0.05).requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight[live:] *= 1e-8
    source = tiny.save(model, Path("model"))
    woqtool.quantize(source, method="gptq", calibration=passages, samples=4, seq_len=96)
    assert open_target("packed.safetensors").audit(open_target(source).model, RuntimeOptions()).findings == []
