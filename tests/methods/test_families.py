"""Every family is calibrated block by block, and goes on where it stopped."""

import pytest

import woqtool
from tests import families
from tests.methods.test_resume import interrupt
from woqtool.methods.gptq import solve as gptq

SMALL = {"samples": 8, "seq_len": 48}


@pytest.mark.parametrize("name", families.MODELS)
def test_a_stopped_run_goes_on_and_loses_less_than_plain_rounding(name, tmp_path, calibrate, divergence, monkeypatch):
    folder = families.save(name, tmp_path / "model")
    options = SMALL | {"method": "tuned", "tune_by": ("model", "block")[list(families.MODELS).index(name) % 2]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, gptq, "_save_block", 2)
        calibrate(folder, **options)
    started = interrupt(monkeypatch, gptq, "BlockSolver", 0)
    path, plain = calibrate(folder, **options), woqtool.quantize(folder, "plain", bits=3, head_bits="none").path
    assert len(started) == families.depth(name) - 1
    losses = [divergence(folder, file, families.auto_class(name)) for file in (path, plain)]
    assert losses[0] < losses[1]


def test_shared_keys_and_values_are_saved_with_the_streams(tmp_path, calibrate, monkeypatch):
    folder = families.save("gemma 4", tmp_path / "model")
    expected = calibrate(folder, "whole", **SMALL).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, gptq, "_save_block", 5)
        calibrate(folder, **SMALL)
    assert calibrate(folder, **SMALL).read_bytes() == expected
