"""What the benchmarks report, never how fast anything is."""

import pytest

from woqtool.bench import limits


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
    assert single["share_of_bandwidth"] == single["bytes_per_s"] / report["limits"]["bytes_per_s"]
    assert "int3 asym g128" in woq(*arguments, "--no-peers", "--isa", "scalar").out


@pytest.mark.parametrize("option", [("--shape", "huge"), ("--rows", "0"), ("--bits", "5"), ("--compute", "fp8")])
def test_bad_options_are_refused(woq, option):
    woq("bench", "gemm", *option).fails(2, option[0])


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_model_reports_the_promised_keys(woq, packed, engine):
    arguments = ("bench", "model", packed, "--prompt-tokens", 20, "--new-tokens", 3, "--repeats", 1, "--engine", engine)
    report = woq(*arguments, "--json").json
    assert report["runtime"]["engine"] == engine
    assert report["prefill_tokens_per_s"] == 20 / report["seconds_to_first_token"]
    assert min(report[key] for key in ("decode_tokens_per_s", "peak_memory_bytes", "decode_share_of_bandwidth")) > 0
    assert "Peak memory" in woq(*arguments).out
    woq("bench", "model", packed, "--engine", engine).fails(2, "576", "128")
