"""What the benchmarks report, never how fast anything is."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from woqtool.bench import limits, model
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.torch.engine import TorchEngine


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(limits, "uncached_bytes", lambda: 1 << 22)


def test_gemm_times_every_combination_beside_peers_that_compute_the_same(woq):
    arguments = ("bench", "gemm", "--shape", "1024x512", "--rows", "1,20", "--bits", "3,4", "--repeats", 1)
    report = woq(*arguments, "--json").json
    assert [(result["m"], result["bits"]) for result in report["results"]] == [(1, 3), (1, 4), (20, 3), (20, 4)]
    single = report["results"][1]
    assert single["speedup_over"].keys() == {"onnxruntime", "torch_int4", "torch_bf16", "torch_fp32"}
    assert single["bytes_per_s"] / single["ops_per_s"] == pytest.approx((4 + 20 / 128) / 8 / 2)
    assert "int3 asym g128" in woq(*arguments, "--no-peers", "--isa", "scalar").out


@pytest.mark.parametrize("option", [("--shape", "huge"), ("--rows", "0"), ("--bits", "5"), ("--compute", "fp8")])
def test_bad_options_are_refused(woq, option):
    woq("bench", "gemm", *option).fails(2, option[0])


@pytest.mark.parametrize("engine", [NativeEngine, TorchEngine])
def test_model_reports_the_rates_of_a_known_clock(woq, packed, engine, monkeypatch):
    """Reading the prompt takes 4 s, and each later token 0.5 s."""
    now, generate = [0.0], engine.generate

    def slowly(self, prompts, decoding):
        def done(place, tokens):
            now[0] += 4 if len(tokens) == 1 else 0.5
            return decoding.done(place, tokens)

        return generate(self, prompts, replace(decoding, done=done))

    monkeypatch.setattr(engine, "generate", slowly)
    monkeypatch.setattr(model, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    name = "native" if engine is NativeEngine else "torch"
    arguments = ("bench", "model", packed, "--prompt-tokens", 20, "--new-tokens", 3, "--repeats", 1, "--engine", name)
    report = woq(*arguments, "--json").json
    assert report["runtime"]["engine"] == name
    assert [report[key] for key in ("seconds_to_first_token", "prefill_tokens_per_s", "decode_tokens_per_s")] == [
        4,
        5,
        2,
    ]
    assert "Peak memory" in woq(*arguments).out
    woq("bench", "model", packed, "--engine", name).fails(2, "576", "128")


def test_the_rate_of_several_sequences_is_their_sum(woq, packed, monkeypatch):
    """Each pass through the model takes 1 s."""
    passes, forward = [], NativeEngine.forward
    monkeypatch.setattr(NativeEngine, "forward", lambda self, segments: passes.append(1) or forward(self, segments))
    monkeypatch.setattr(model, "time", SimpleNamespace(perf_counter=lambda: len(passes)))
    arguments = ("bench", "model", packed, "--prompt-tokens", 100, "--new-tokens", 4, "--repeats", 1, "--json")
    assert woq(*arguments, "--sequences", 8).json["decode_tokens_per_s"] == 8
