"""`woq bench model`: a whole model's speed and memory."""

import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from woqtool.bench import limits
from woqtool.checkpoint.reader import Checkpoint
from woqtool.checkpoint.summary import bits_per_weight
from woqtool.engine.interface import Decoding, Engine
from woqtool.engine.native.cpu import NativeEngine
from woqtool.errors import InputError
from woqtool.models.engines import load_checkpoint_engine
from woqtool.option import require, whole
from woqtool.progress import progress
from woqtool.runtime import hardware, sycl
from woqtool.runtime.options import RuntimeOptions


def run(path: str | Path, options: RuntimeOptions, prompt_tokens: int, new_tokens: int, repeats: int) -> dict[str, Any]:
    for option, value in (("--prompt-tokens", prompt_tokens), ("--new-tokens", new_tokens), ("--repeats", repeats)):
        require(option, value, whole(most=2**22))
    started = time.perf_counter()
    checkpoint = Checkpoint(path)
    engine = load_checkpoint_engine(checkpoint, options)
    load_seconds = time.perf_counter() - started
    context = options.context or engine.max_context
    if context and prompt_tokens + new_tokens > context:
        raise InputError(
            f"This takes {prompt_tokens + new_tokens} tokens, and the context holds {context}. Lower --prompt-tokens."
        )
    prompt = np.random.default_rng(0).integers(engine.vocabulary, size=prompt_tokens).tolist()
    _time(engine, prompt[:16], 1)  # starts the threads, and touches the workspace
    timings = []
    with progress("Timing", repeats) as advance:
        for _ in range(repeats):
            timings.append(_time(engine, prompt, new_tokens))
            advance(1)
    prefill, decode = map(statistics.median, zip(*timings, strict=True))
    peak = _peak_memory()  # before the bandwidth test's own buffer
    cache_bytes = engine.decoder.cache_bytes(prompt_tokens + new_tokens) if isinstance(engine, NativeEngine) else None
    read = _weight_bytes(checkpoint) + (cache_bytes or 0) * (prompt_tokens + new_tokens / 2) / (
        prompt_tokens + new_tokens
    )
    bandwidth = limits.bandwidth(options.resolve()) if options.device == "cpu" else None
    return {
        "cpu": hardware.cpu_name(),
        "runtime": engine.runtime,
        "file_bytes": checkpoint.file_bytes,
        "bits_per_weight": bits_per_weight(checkpoint.layers.values()),
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "load_seconds": load_seconds,
        "prefill_tokens_per_s": prompt_tokens / prefill,
        "decode_tokens_per_s": new_tokens / decode,
        "seconds_to_first_token": prefill,
        "peak_memory_bytes": peak,
        "kv_cache_bytes": cache_bytes,
        "bandwidth_bytes_per_s": bandwidth,
        "decode_bytes_per_s": read * new_tokens / decode,
        "decode_share_of_bandwidth": bandwidth and read * new_tokens / decode / bandwidth,
        "device_bytes": None if bandwidth else sycl.open_device(options.device).handle.counts().allocated_bytes,
    }


def _time(engine: Engine, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and for that many more."""
    times = [time.perf_counter()]

    def never_done(*_: object) -> bool:
        times.append(time.perf_counter())
        return False

    engine.generate([prompt], Decoding(new_tokens + 1, never_done))
    return times[1] - times[0], times[-1] - times[1]


def _weight_bytes(checkpoint: Checkpoint) -> int:
    """What one token reads: all but the tables that it only looks one row up in."""
    sizes = {name: layer.nbytes for name, layer in checkpoint.layers.items()}
    sizes |= {name: spec.nbytes for name, spec in checkpoint.used_floats.items()}
    tables = [size for name, size in sizes.items() if any(word in name for word in ("embed", "wte", "wpe"))]
    tied = not any("lm_head" in name for name in sizes)
    return sum(sizes.values()) - sum(tables) + (max(tables, default=0) if tied else 0)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's ru_maxrss starts from the parent process's.
    if own := re.search(r"VmHWM:\s*(\d+) kB", hardware.read_setting(Path("/proc/self/status"))):
        return 1024 * int(own[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
