import numpy as np
import pytest

from tests import faults, oracles
from woqtool.audit.checkpoint.weights import LayerCheck
from woqtool.pipeline.write import SourceValues
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import from_codes
from woqtool.storage.checkpoint.format import PackedLayer

LAYER = "model.layers.1.self_attn.o_proj"


def transposed(weight):
    scheme = weight.grid
    codes, scales, zeros = oracles.round_to_nearest(
        weight.dequantize().T, scheme.bits, scheme.group_size, "asym", "fp32"
    )
    return from_codes(scheme, codes, scales, zeros)


@pytest.mark.parametrize(
    ("bits", "fault", "pattern"),
    [
        *((bits, faults.zeros_off_by_one, "zeros_off_by_one") for bits in (2, 3, 4, 8)),
        *((bits, transposed, "transposed") for bits in (2, 4)),
        *((bits, faults.scales_shifted, "scales_shifted") for bits in (3, 4)),
        (4, faults.nibbles_swapped, "nibbles_swapped"),
    ],
)
def test_a_fault_in_calibrated_weights(woq, llama, calibrate, monkeypatch, bits, fault, pattern):
    healthy = SourceValues.quantized

    def faulty(values, layer):
        return map(fault, healthy(values, layer)) if layer.name == LAYER else healthy(values, layer)

    monkeypatch.setattr(SourceValues, "quantized", faulty)
    calibrate(llama, bits=bits, method="tuned" if bits == 4 else "gptq", self_samples=0)
    findings = woq("diagnose", "--source", llama, "--engine", "torch", "--json").json["findings"]
    assert [(f["layer"], f["stage"], f["pattern"]) for f in findings] == [(LAYER, "weights", pattern)]


def checked(source, values, method):
    scheme = Scheme(8, 32, True, "fp16")
    weight = from_codes(scheme, *oracles.round_to_nearest(values, 8, 32, "full", "fp32"))
    check = LayerCheck(PackedLayer("", 64, 64, scheme, method, "linear"), lambda: weight, source.__getitem__)
    check.add(next(check.pieces()))
    return check


@pytest.mark.parametrize("method", ["gptq", "imported"])
def test_a_channel_shrunk_to_almost_nothing_is_no_fault_and_a_lost_layer_is(method):
    source = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    stored = source + 0.4 * np.random.default_rng(1).standard_normal(source.shape, np.float32)
    stored[:, 0] = (
        0.003 * source[:, 0]
        + np.roll(source[:, 0], 1)
        - source[:, 0] * (source[:, 0] @ np.roll(source[:, 0], 1)) / (source[:, 0] @ source[:, 0])
    )
    errors = []
    for values in (stored, 0 * stored, np.roll(stored, 1, axis=0)):
        errors.append(checked(source, values, method).distance.relative)
    assert errors[0] < 0.5 and min(errors[1:]) > 0.95


def test_a_layer_that_calibration_moved_by_its_whole_size_is_no_fault_and_a_doubled_or_unrelated_one_is():
    source, noise = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    source[3, :32] *= 30  # an outlier, as real layers have
    noise *= source.std()
    for values, is_sound in ((source + noise, True), (2 * source, False), (noise, False), (0.2 * source, False)):
        with np.errstate(all="ignore"):
            assert (checked(source, values, "gptq").verdict() is None) == is_sound


def test_a_changed_norm_and_a_kernel_fault_in_a_calibrated_checkpoint(woq, llama, calibrate, tmp_path, monkeypatch):
    tensors, metadata = oracles.read(calibrate(llama))
    tensors["model.norm.weight"][3] += 1
    result = woq("diagnose", oracles.write(tmp_path / "bad", tensors, metadata), "--source", llama, "--json")
    assert [finding["layer"] for finding in result.json["findings"]] == ["model.norm"]
    faults.break_kernel(monkeypatch, faults.zeros_ignored)
    findings = woq("diagnose", "--source", llama, "--json").json["findings"]
    assert len(findings) == 14 and {(f["stage"], f["pattern"]) for f in findings} == {("kernel", "zeros_ignored")}
