import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import tiny
from woqtool.methods.mixed_bits.allocation import allocate
from woqtool.quant.layer import bits_per_weight
from woqtool.quant.scheme import BITS, Scheme
from woqtool.storage.checkpoint.format import PackedLayer


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its first block matters much, and its last hardly."""
    model = tiny.build("llama", num_hidden_layers=3).requires_grad_(False)
    for linear in (model.model.layers[2].self_attn.o_proj, model.model.layers[2].mlp.down_proj):
        linear.weight *= 0.05
    return tiny.save(model, tmp_path_factory.mktemp("uneven") / "model")


@given(st.integers(0, 1000), st.floats(2.7, 9.5))
def test_the_choice_is_the_best_that_fits(seed, target):
    random = np.random.default_rng(seed)
    layers = [
        PackedLayer(f"b.{i}.out", int(random.integers(1, 5)) * 32, 64, Scheme(4, 32, False, "bf16"), "rtn", "linear")
        for i in range(4)
    ]
    costs = {layer.name: random.lognormal(0, 2) * 4.0 ** -np.array(BITS) for layer in layers}

    def loss(chosen):
        return sum(costs[layer.name][BITS.index(layer.grid.bits)] for layer in chosen)

    choices = {layer.name: [layer.with_scheme(bits=bits) for bits in BITS] for layer in layers}
    every = list(itertools.product(*choices.values()))
    budget = int(target * sum(layer.n * layer.k for layer in layers) / 8)
    chosen = allocate(choices, {name: own.tolist() for name, own in costs.items()}, budget, str)
    assert bits_per_weight(chosen) <= target + 1e-9
    assert loss(chosen) == pytest.approx(min(loss(each) for each in every if bits_per_weight(each) <= target + 1e-9))


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_the_size_of_int3_is_spent_better(woq, uneven, calibrate, divergence, method):
    options = {"method": method} | ({"samples": 128, "seq_len": 512, "calibration": "self"} if method == "rtn" else {})
    uniform = calibrate(uneven, "uniform", **options)
    target = woq("inspect", uniform, "--json").json["bits_per_weight"]
    mixed = calibrate(uneven, method=method, bits=4, target_bits=target)
    summary = woq("inspect", mixed, "--json").json
    assert target - 0.1 < summary["bits_per_weight"] <= target
    assert divergence(uneven, mixed) < 0.7 * divergence(uneven, uniform)
    widths = {name.removeprefix("model.layers."): layer["bits"] for name, layer in summary["layers"].items()}
    for block in range(3):
        assert len({widths[f"{block}.self_attn.{part}_proj"] for part in "qkv"}) == 1
        assert widths[f"{block}.mlp.gate_proj"] == widths[f"{block}.mlp.up_proj"]
    assert widths["2.mlp.up_proj"] < widths["0.self_attn.v_proj"]
    assert "int2" in woq("inspect", mixed, "--layers").out


def test_a_dry_run_measures_nothing(uneven):
    planned = woqtool.quantize(uneven, target_bits=4, dry_run=True)
    assert 3 < planned.bits_per_weight <= 4 and not planned.path.exists()
