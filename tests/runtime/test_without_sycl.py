"""What holds for SYCL whether or not its library is built."""

import types

import pytest
import transformers

from woqtool.engines.native.sycl_memory import plan_memory
from woqtool.families import decoder as native_config
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.floats import BF16
from woqtool.runtime import sycl
from woqtool.runtime.options import Runtime
from woqtool.sources.assets import Assets
from woqtool.sources.structure import Structure
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.safetensors import TensorSpec


@pytest.fixture
def uncached(monkeypatch):
    for name in ("library", "_open"):
        monkeypatch.setattr(sycl, name, getattr(sycl, name).__wrapped__)


def test_without_the_library_nothing_falls_back(woq, packed, monkeypatch, uncached):
    monkeypatch.setattr(sycl, "library_path", lambda: None)
    for command in (
        ("generate", packed, "--prompt", "The"),
        ("eval", packed, "--task", "fidelity"),
        ("diagnose", packed),
    ):
        woq(*command, "--device", "sycl").fails(3, "not installed", "make sycl")
    doctor = woq("doctor", "--json")
    assert doctor.code == 0 and len(doctor.json["devices"]) == 1 and "make sycl" in doctor.json["sycl"]


def test_without_a_device(woq, packed, monkeypatch, uncached):
    monkeypatch.setattr(sycl, "library", lambda: types.SimpleNamespace(devices=list))
    woq("generate", packed, "--prompt", "The", "--device", "SYCL:0").fails(3, "no device", "driver")
    woq("generate", packed, "--prompt", "The", "--device", "sycl:x").fails(2, "sycl:N")


@pytest.mark.parametrize(("kv_cache", "expected"), [("fp16", 4.27e9), ("fp32", 4.81e9)])
def test_llama_2_7b_is_planned_in_under_5_gb(kv_cache, expected):
    config = transformers.LlamaConfig(max_position_embeddings=4096)  # its defaults are the 7B's sizes
    structure = Structure(Assets({"config.json": config.to_json_string().encode()}, "7B"))
    settings = QuantizeSettings(group_size=128)
    layers = {
        name: PackedLayer(name, site.n, site.k, settings.scheme_for(site.role, site.k), "rtn", site.role)
        for name, site in structure.sites.items()
    }
    assert sum(layer.n * layer.k for layer in layers.values()) == pytest.approx(6.74e9, rel=1e-3)
    floats = {name: TensorSpec(BF16, shape) for name, shape in structure.shapes.items() if len(shape) == 1}
    runtime = Runtime("scalar", "fp32", "fp32", 1, "sycl", kv_cache)
    plan = plan_memory(native_config.interpret(config.to_dict()), layers, floats, runtime)
    assert plan.total(1024) == pytest.approx(expected, rel=0.005)
