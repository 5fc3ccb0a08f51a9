"""`woq bench gemm`: times woq's matrix products and other libraries', in alternating runs."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from woqtool.base.progress import notice, progress
from woqtool.bench import limits, peers
from woqtool.bench.peers import Contender
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import hardware
from woqtool.runtime.options import Runtime, RuntimeOptions

STREAMED_ROWS = 16  # Up to this many rows, memory can be the limit, so the weights must not stay in the cache.
SETTLE_SECONDS = 0.01  # the pause that lets the last contender's threads stop spinning
SLOW_SECONDS = 1.5  # A contender whose run takes longer than this is not run again.


@dataclass(frozen=True)
class Cases:
    shapes: Sequence[tuple[int, int]]  # k, n
    rows: Sequence[int]
    settings: Sequence[QuantizeSettings]
    options: Sequence[RuntimeOptions]
    repeats: int
    with_peers: bool


def run(cases: Cases) -> dict[str, Any]:
    runtimes = [options.resolve() for options in cases.options]
    first = runtimes[0]
    torch.set_num_threads(first.threads)
    if cases.with_peers and not peers.has_onnx_runtime():
        notice("ONNX Runtime is left out. To time it too: pip install onnx onnxruntime")
    results = []
    with progress("Timing", len(cases.shapes) * len(cases.rows) * len(cases.settings)) as advance:
        machine = limits.arithmetic(first) | {"bytes": limits.bandwidth(first)}
        for (k, n), streamed in itertools.product(cases.shapes, (True, False)):
            if rows := [m for m in cases.rows if (m <= STREAMED_ROWS) == streamed]:
                total_bytes = limits.uncached_bytes() if streamed else 0
                # Without peers there is memory for all the settings to alternate with each other.
                for together in [[one] for one in cases.settings] if cases.with_peers else [cases.settings]:
                    weights = [_random_weight(k, n, settings, first) for settings in together]
                    for result in _time_weights(weights, rows, runtimes, total_bytes, cases):
                        results.append(result)
                        advance(1 / len(runtimes))
        # Clock speed and other load drift, so the limits are measured twice and the better value is kept.
        again = limits.arithmetic(first) | {"bytes": limits.bandwidth(first)}
    best = {name: rate and max(rate, again[name] or 0) for name, rate in machine.items()}
    for result in results:
        on_cpu = result["device"] == "cpu"  # The limits were measured on the CPU.
        limit = best[result["compute"]] if on_cpu else None
        streamed = on_cpu and result["m"] <= STREAMED_ROWS
        result["share_of_arithmetic"] = limit and result["ops_per_s"] / limit
        result["share_of_bandwidth"] = result["bytes_per_s"] / best["bytes"] if streamed else None
    return {
        "cpu": hardware.cpu_name(),
        "runtime": {"isa": first.isa, "threads": first.threads},
        "limits": {"bytes_per_s": best.pop("bytes"), "ops_per_s": best},
        "results": sorted(results, key=lambda result: (cases.shapes.index((result["k"], result["n"])), result["m"])),
    }


def _random_weight(k: int, n: int, settings: QuantizeSettings, runtime: Runtime) -> QuantizedWeight:
    values = np.random.default_rng(0).standard_normal((n, k), np.float32)
    return settings.scheme_for("linear", k).round("", values, runtime.isa, runtime.team())


def _time_weights(
    weights: list[QuantizedWeight], rows: list[int], runtimes: list[Runtime], total_bytes: int, cases: Cases
) -> Iterator[dict[str, Any]]:
    pairs = {f"woq {index}": case for index, case in enumerate(itertools.product(weights, runtimes))}
    ours = {
        name: _ours(w, runtime, max(1, total_bytes // w.grid.nbytes(w.n, w.k))) for name, (w, runtime) in pairs.items()
    }
    others = _peers(weights[0], total_bytes, runtimes[0].threads) if cases.with_peers else {}
    for m in rows:
        x = np.random.default_rng(m).standard_normal((m, weights[0].k), np.float32)
        seconds = _alternate(ours | others, x, cases.repeats, same_weight=len(weights) == 1)
        for name, (weight, runtime) in pairs.items():
            typical = statistics.median(seconds[name])
            yield {
                "m": m,
                "k": weight.k,
                "n": weight.n,
                "bits": weight.grid.bits,
                "scheme": weight.grid.name,
                "group_size": weight.grid.group_size,
                "compute": runtime.compute,
                "device": runtime.device,
                "ops_per_s": 2 * m * weight.n * weight.k / typical,
                "bytes_per_s": weight.grid.nbytes(weight.n, weight.k) / typical,
                "speedup_over": {
                    peer: statistics.median(a / b for a, b in zip(seconds[peer], seconds[name], strict=False))
                    for peer in others
                },
            }


def _ours(weight: QuantizedWeight, runtime: Runtime, copies: int) -> Contender:
    """Returns woq's product. Its time includes rounding the activations, and a device's copies and its wait."""
    matrices = [runtime.matrix(weight, runtime.compute) for _ in range(copies)]
    return Contender(copies, lambda x: x, lambda x: [matrix.multiply(x) for matrix in matrices][-1])


def _peers(weight: QuantizedWeight, total_bytes: int, threads: int) -> dict[str, Contender]:
    found = {
        "onnxruntime": peers.onnx_runtime(weight, total_bytes, threads),
        "torch_int4": peers.torch_int4(weight, total_bytes),
        "torch_bf16": peers.torch_dense(weight, torch.bfloat16, total_bytes),
        "torch_fp32": peers.torch_dense(weight, torch.float32, total_bytes),
    }
    return {name: contender for name, contender in found.items() if contender}


def _alternate(
    contenders: dict[str, Contender], x: peers.Floats, repeats: int, same_weight: bool
) -> dict[str, list[float]]:
    """Returns each contender's seconds per product in each round. A first round warms up and compares the results."""
    inputs = {name: contender.prepare(x) for name, contender in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    expected, active = None, dict(contenders)
    for round_number in range(repeats + 1):
        for name, contender in list(active.items()):
            time.sleep(SETTLE_SECONDS)
            started = time.perf_counter()
            product = contender.run(inputs[name])
            elapsed = time.perf_counter() - started
            if elapsed > SLOW_SECONDS:
                del active[name]
            if round_number or elapsed > SLOW_SECONDS:
                seconds[name].append(elapsed / contender.copies)
            if same_weight and not round_number:
                product = torch.as_tensor(product).float()
                expected = product if expected is None else expected
                if (product - expected).norm() > 0.1 * expected.norm():
                    raise AssertionError(f"{name} computes another product than woq does")
    return seconds
