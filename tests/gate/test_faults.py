"""Each fault must fail a gate that has only a lock, and be pinned on the right stage and layers.

WOQ_TEST_MODEL=openai-community/gpt2 runs the same on the real model, which must be in the Hub's cache.
"""

import os
import shutil

import pytest
import torch
import yaml

import woqtool
from tests import faults, oracles, tiny
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.options import COMPUTES
from woqtool.storage.checkpoint.reader import Checkpoint

REAL_MODEL = os.environ.get("WOQ_TEST_MODEL")
GROUP_SIZE = 512 if REAL_MODEL else 64  # leaves a short group in all but the MLP's second layer
SQUARE, WIDE = "transformer.h.1.attn.c_proj", "transformer.h.1.mlp.c_proj"
BEST_ISA = usable_isas()[-1]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A recipe with its lock, and the layers of its checkpoint."""
    folder = tmp_path_factory.mktemp("locked")
    model = REAL_MODEL or str(tiny.save("gpt2", folder / "gpt2"))
    content = {
        "model": model,
        "quantize": {"group_size": GROUP_SIZE},
        "eval": {"tasks": "fidelity", "limit": 8, "context": 64},
    }
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(content))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WOQ_CACHE_DIR", str(folder / "cache"))
        assert woqtool.run_recipe(path, update_lock=True).lock_written
    return path, Checkpoint(woqtool.quantize(model, folder / "packed.safetensors", group_size=GROUP_SIZE).path).layers


def assert_caught(woq, recipe, stage, layers, pattern):
    result = woq("run", recipe, "--json")
    assert (result.code, result.json["passed"]) == (1, False)
    findings = result.json["variants"][0]["findings"]
    assert sorted((f["layer"], f["stage"], f["pattern"]) for f in findings) == [
        (name, stage, pattern) for name in sorted(layers)
    ]
    return findings


def linears(layers):
    return [name for name, layer in layers.items() if layer.role == "linear"]


@pytest.mark.parametrize(
    ("fault", "layer", "pattern"),
    [
        (faults.zeros_off_by_one, None, "zeros_off_by_one"),
        (faults.zeros_off_by_one, WIDE, "zeros_off_by_one"),
        (faults.scales_shifted, WIDE, "scales_shifted"),
        (faults.nibbles_swapped, WIDE, "nibbles_swapped"),
        ("transposed", SQUARE, "transposed"),
    ],
)
def test_a_fault_in_the_weights(woq, locked, monkeypatch, fault, layer, pattern):
    faults.break_quantizer(monkeypatch, fault, layer)
    assert_caught(woq, locked[0], "weights", [layer] if layer else linears(locked[1]), pattern)


def test_zero_points_ignored_under_int8_only(woq, locked, monkeypatch):
    faults.break_kernel(monkeypatch, faults.zeros_ignored, lambda isa, compute: compute == "int8")
    findings = assert_caught(woq, locked[0], "kernel", linears(locked[1]), "zeros_ignored")
    assert f"right with {BEST_ISA} fp32" in findings[0]["message"].replace(f"{BEST_ISA} bf16, ", "")
    assert woq("diagnose", locked[0].with_name("packed.safetensors"), "--compute", "fp32").code == 0


def test_bf16_scales_read_as_fp16(woq, locked, monkeypatch):
    faults.break_kernel(monkeypatch, faults.bf16_read_as_fp16)
    assert_caught(woq, locked[0], "kernel", locked[1], "scales_misread")


def test_the_short_last_group_dropped_on_one_isa(woq, locked, monkeypatch):
    faults.break_kernel(monkeypatch, faults.short_group_dropped, lambda isa, compute: isa == BEST_ISA)
    short = [name for name, layer in locked[1].items() if layer.k % layer.grid.group_size]
    assert 0 < len(short) < len(linears(locked[1]))
    findings = assert_caught(woq, locked[0], "kernel", short, "last_group_dropped")
    assert BEST_ISA == "scalar" or "scalar int8" in findings[0]["message"]


def test_healthy_checkpoints_raise_no_alarm_on_any_isa_or_thread_count(woq, recipe, monkeypatch):
    matrix = {"bits": [2, 3, 4, 8], "scheme": ["sym", "asym"]}
    path = recipe(matrix=matrix, gates=None, **({"model": REAL_MODEL} if REAL_MODEL else {}))
    assert woq("run", path, "--update-lock").code == 0
    for threads, isa in enumerate(usable_isas()[:-1], 1):
        monkeypatch.setenv("WOQ_ISA", isa)
        monkeypatch.setenv("WOQ_THREADS", str(threads))
        result = woq("run", path)
        assert result.code == 0, result.out


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("grid", [{}, {"scheme": "sym"}, {"scheme": "sym", "sym_range": "restricted"}])
def test_diagnose_finds_nothing_in_a_healthy_checkpoint(woq, llama, bits, grid):
    model = REAL_MODEL or llama
    paths = [(isa, compute) for isa in usable_isas() for compute in COMPUTES]
    cases = [("bf16", "auto"), ("fp16", 128), ("fp32", "channel")][: 1 if REAL_MODEL else None]
    for turn, (scale_dtype, group_size) in enumerate(cases, bits + 3 * len(grid)):
        woqtool.quantize(
            model, bits=bits, head_bits=bits, scale_dtype=scale_dtype, group_size=group_size, force=True, **grid
        )
        isa, compute = paths[turn % len(paths)]
        result = woq(
            "diagnose", "--source", model, "--isa", isa, "--compute", compute, "--threads", 1 + turn % 2, "--json"
        )
        assert (result.code, result.json["findings"]) == (0, [])
        assert sum(layer["share"] for layer in result.json["ranking"]) == pytest.approx(1)


def test_the_ranking_follows_the_loss_that_each_layer_really_causes(woq, llama, packed):
    estimated = {layer["layer"]: layer["kl"] for layer in woq("diagnose", packed, "--json").json["ranking"]}
    for name in (
        "model.layers.0.self_attn.v_proj",
        "model.layers.1.self_attn.q_proj",
        "model.layers.0.mlp.down_proj",
        "lm_head",
    ):
        alone = woqtool.quantize(llama, skip=[other for other in estimated if other != name], force=True).path
        scores = woqtool.evaluate(alone, "fidelity", source=llama, context=64, limit=16, compute="fp32").results[
            "fidelity"
        ]
        assert estimated[name] == pytest.approx(scores["kl"], rel=0.5)


def test_a_changed_norm_and_a_single_bad_group_are_found(woq, llama, packed, tmp_path):
    tensors, metadata = oracles.read(packed)
    tensors["model.norm.weight"][3] += 1
    tensors["lm_head.weight_scale"][300, 1] *= 1.25
    result = woq("diagnose", oracles.write(tmp_path / "bad", tensors, metadata), "--source", llama)
    assert result.code == 1
    assert "model.norm " in result.out and "1 of 990 groups" in result.out and "Faults in 2 layers" in result.out


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_weights_that_a_method_moved_on_purpose_are_no_fault_but_a_fault_in_them_is(
    woq, llama, tmp_path, monkeypatch, bits
):
    """As calibration does: channels rescaled, and every weight nudged by far more than int8's step."""
    folder = shutil.copytree(llama, tmp_path / "moved")
    model = tiny.build("llama").requires_grad_(False)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight += 0.15 * module.weight.std() * torch.randn_like(module.weight)
            module.weight *= (0.3 * torch.randn(module.in_features)).exp() * (
                0.3 * torch.randn(module.out_features, 1)
            ).exp()
    model.save_pretrained(folder)
    source = Checkpoint(woqtool.quantize(llama).path).source

    def findings():
        tensors, metadata = oracles.read(woqtool.quantize(folder, bits=bits, force=True).path)
        layers = {name: layer | {"method": "other"} for name, layer in metadata["layers"].items()}
        oracles.write(tmp_path / "packed.safetensors", tensors, metadata | {"layers": layers, "source": source})
        return [(f["layer"], f["pattern"]) for f in woq("diagnose", "--source", llama, "--json").json["findings"]]

    assert findings() == []
    layer = "model.layers.1.self_attn.o_proj"
    injected = {
        faults.zeros_off_by_one: "zeros_off_by_one",
        faults.scales_shifted: "scales_shifted",
        "transposed": "transposed",
    }
    for fault, pattern in injected.items():
        with monkeypatch.context() as patch:
            faults.break_quantizer(patch, fault, layer)
            assert findings() == [(layer, pattern)]
