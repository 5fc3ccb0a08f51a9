"""`woq bench gemm`: times woq's matrix products and other libraries', in alternating runs."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from woqtool.base.progress import notice, progress
from woqtool.bench import limits, peers
from woqtool.bench.peers import Contender
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.grid import Floats
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import hardware
from woqtool.runtime.options import Runtime, RuntimeOptions

STREAMED_ROWS = 16  # Up to this many rows, memory can be the limit, so the weights must not stay in the cache.
SETTLE_SECONDS = 0.01  # the pause that lets the last contender's threads stop spinning
SLOW_SECONDS = 1.5  # A contender whose run takes longer than this is not run again.


def run(
    shapes: Sequence[tuple[int, int]],  # k, n
    rows: Sequence[int],
    settings: Sequence[QuantizeSettings],
    options: Sequence[RuntimeOptions],
    repeats: int,
    with_peers: bool,
) -> dict[str, Any]:
    runtimes = [one.resolve() for one in options]
    first = runtimes[0]
    torch.set_num_threads(first.threads)
    if with_peers and not peers.HAS_ONNX_RUNTIME:
        notice("ONNX Runtime is left out. To time it too: pip install onnx onnxruntime")
    # Without peers there is memory for all the settings to alternate with each other.
    groups = [[one] for one in settings] if with_peers else [list(settings)]
    # The rows that stream from memory share many copies of each weight, and the others need only one.
    row_groups = filter(None, [[m for m in rows if m <= STREAMED_ROWS], [m for m in rows if m > STREAMED_ROWS]])
    results = []
    with progress("Timing", len(shapes) * len(rows) * len(settings) * len(runtimes)) as advance:
        before = limits.measure(first)
        for (k, n), some_rows, group in itertools.product(shapes, row_groups, groups):
            weights = [_random_weight(k, n, one, first) for one in group]
            for result in _time_weights(weights, some_rows, runtimes, repeats, with_peers):
                results.append(result)
                advance(1)
        # Clock speed and other load drift, so the limits are measured twice and the better value is kept.
        best = {name: max(rate, before[name]) for name, rate in limits.measure(first).items()}
    bandwidth = best.pop("bytes")
    for result in results:
        on_cpu = result["device"] == "cpu"  # The limits were measured on the CPU.
        limit = best[result["compute"]] if on_cpu else 0
        streamed = on_cpu and result["m"] <= STREAMED_ROWS
        result["share_of_arithmetic"] = result["ops_per_s"] / limit if limit else None
        result["share_of_bandwidth"] = result["bytes_per_s"] / bandwidth if streamed else None
    return {
        "cpu": hardware.cpu_name(),
        "runtime": {"isa": first.isa, "threads": first.threads},
        "limits": {"bytes_per_s": bandwidth, "ops_per_s": {name: rate or None for name, rate in best.items()}},
        "results": sorted(results, key=lambda result: (shapes.index((result["k"], result["n"])), result["m"])),
    }


def _random_weight(k: int, n: int, settings: QuantizeSettings, runtime: Runtime) -> QuantizedWeight:
    values = np.random.default_rng(0).standard_normal((n, k), np.float32)
    return settings.scheme_for("linear", k).round("", values, runtime.isa, runtime.team())


def _time_weights(
    weights: list[QuantizedWeight], rows: list[int], runtimes: list[Runtime], repeats: int, with_peers: bool
) -> Iterator[dict[str, Any]]:
    total_bytes = limits.uncached_bytes() if rows[0] <= STREAMED_ROWS else 0
    pairs = {f"woq {index}": case for index, case in enumerate(itertools.product(weights, runtimes))}
    ours = {name: _ours(weight, runtime, total_bytes) for name, (weight, runtime) in pairs.items()}
    others = peers.contenders(weights[0], total_bytes, runtimes[0].threads) if with_peers else {}
    for m in rows:
        x = np.random.default_rng(m).standard_normal((m, weights[0].k), np.float32)
        seconds = _alternate(ours | others, x, repeats, same_weight=len(weights) == 1)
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


def _ours(weight: QuantizedWeight, runtime: Runtime, total_bytes: int) -> Contender:
    """Returns woq's product. Its time includes rounding the activations, and a device's transfers and waits."""
    copies = max(1, total_bytes // weight.grid.nbytes(weight.n, weight.k))
    matrices = [runtime.matrix(weight, runtime.compute) for _ in range(copies)]
    return Contender(copies, lambda x: [matrix.multiply(x) for matrix in matrices][-1])


def _alternate(contenders: dict[str, Contender], x: Floats, repeats: int, same_weight: bool) -> dict[str, list[float]]:
    """Returns each contender's seconds per product in each round. A first round warms up and compares the results."""
    inputs = {name: torch.from_numpy(x).to(one.dtype) if one.dtype else x for name, one in contenders.items()}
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
