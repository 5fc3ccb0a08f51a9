"""`woq bench gemm`: our products and the peers', in alternating runs."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from woqtool.bench import limits, peers
from woqtool.bench.peers import Contender
from woqtool.checkpoint.format import Layer
from woqtool.engine import hardware
from woqtool.engine.matrix import Matrix
from woqtool.engine.runtime import Runtime, RuntimeOptions
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.progress import notice, progress
from woqtool.quant.rounding import round_to_nearest
from woqtool.quant.weight import QuantizedWeight

STREAMED_ROWS = 16  # up to here, memory can be the limit, so the weights must not stay in the cache
SETTLE_SECONDS = 0.01  # for the last contender's threads to stop spinning
SLOW_SECONDS = 1.5  # a contender whose run takes longer is run once


@dataclass(frozen=True)
class Plan:
    shapes: Sequence[tuple[int, int]]  # k, n
    rows: Sequence[int]
    settings: Sequence[QuantizeSettings]
    options: Sequence[RuntimeOptions]
    repeats: int
    with_peers: bool


def run(plan: Plan) -> dict[str, Any]:
    runtimes = [options.resolve() for options in plan.options]
    first = runtimes[0]
    torch.set_num_threads(first.threads)
    if plan.with_peers and not peers.has_onnx_runtime():
        notice("ONNX Runtime is left out. To time it too: pip install onnx onnxruntime")
    results = []
    with progress("Timing", len(plan.shapes) * len(plan.rows) * len(plan.settings)) as advance:
        machine = limits.arithmetic(first) | {"bytes": limits.bandwidth(first)}
        for (k, n), streamed in itertools.product(plan.shapes, (True, False)):
            if rows := [m for m in plan.rows if (m <= STREAMED_ROWS) == streamed]:
                total_bytes = limits.uncached_bytes() if streamed else 0
                for settings in plan.settings:
                    for result in _time_weight(k, n, settings, rows, runtimes, total_bytes, plan):
                        results.append(result)
                        advance(1 / len(runtimes))
        # Clocks and neighbours drift, and a limit is the best that was seen.
        again = limits.arithmetic(first) | {"bytes": limits.bandwidth(first)}
    best = {name: rate and max(rate, again[name] or 0) for name, rate in machine.items()}
    for result in results:
        limit = best[result["compute"]]
        result["share_of_arithmetic"] = limit and result["ops_per_s"] / limit
        result["share_of_bandwidth"] = result["bytes_per_s"] / best["bytes"] if result["m"] <= STREAMED_ROWS else None
    return {
        "cpu": hardware.cpu_name(),
        "runtime": {"isa": first.isa, "threads": first.threads},
        "limits": {"bytes_per_s": best.pop("bytes"), "ops_per_s": best},
        "results": sorted(results, key=lambda result: (plan.shapes.index((result["k"], result["n"])), result["m"])),
    }


def _time_weight(
    k: int, n: int, settings: QuantizeSettings, rows: list[int], runtimes: list[Runtime], total_bytes: int, plan: Plan
) -> Iterator[dict[str, Any]]:
    random, first = np.random.default_rng(0), runtimes[0]
    scheme = settings.scheme_for("linear", k)
    assert scheme is not None
    weight = round_to_nearest(
        "", random.standard_normal((n, k), np.float32), scheme, "full", first.isa, first.executor()
    )
    file_bytes = Layer("", n, k, scheme, "rtn", "linear").nbytes
    ours = {runtime.compute: _ours(weight, runtime, max(1, total_bytes // file_bytes)) for runtime in runtimes}
    others = _peers(weight, total_bytes, first.threads) if plan.with_peers else {}
    for m in rows:
        seconds = _alternate(ours | others, random.standard_normal((m, k), np.float32), plan.repeats)
        for compute in ours:
            typical = statistics.median(seconds[compute])
            yield {
                "m": m,
                "k": k,
                "n": n,
                "bits": scheme.bits,
                "scheme": scheme.name,
                "group_size": scheme.group_size,
                "compute": compute,
                "ops_per_s": 2 * m * n * k / typical,
                "bytes_per_s": file_bytes / typical,
                "speedup_over": {
                    name: statistics.median(a / b for a, b in zip(seconds[name], seconds[compute], strict=False))
                    for name in others
                },
            }


def _ours(weight: QuantizedWeight, runtime: Runtime, copies: int) -> Contender:
    """Rounding the activations is inside the product, and so is timed."""
    matrices = [Matrix(weight, runtime.isa, runtime.compute, runtime.executor()) for _ in range(copies)]
    return Contender(copies, lambda x: x, lambda x: [matrix.multiply(x) for matrix in matrices][-1])


def _peers(weight: QuantizedWeight, total_bytes: int, threads: int) -> dict[str, Contender]:
    found = {
        "onnxruntime": peers.onnx_runtime(weight, total_bytes, threads),
        "torch_int4": peers.torch_int4(weight, total_bytes),
        "torch_bf16": peers.torch_dense(weight, torch.bfloat16, total_bytes),
        "torch_fp32": peers.torch_dense(weight, torch.float32, total_bytes),
    }
    return {name: contender for name, contender in found.items() if contender}


def _alternate(contenders: dict[str, Contender], x: peers.Floats, repeats: int) -> dict[str, list[float]]:
    """Seconds for one product, for each round. The first round only warms up, and checks that all agree."""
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
            if not round_number:
                product = torch.as_tensor(product).float()
                expected = product if expected is None else expected
                if (product - expected).norm() > 0.1 * expected.norm():
                    raise AssertionError(f"{name} computes another product than woq does")
    return seconds
