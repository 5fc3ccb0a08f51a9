"""`woq bench model`: a whole model's speed and memory."""

import re
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.option import require, whole
from woqtool.base.progress import progress
from woqtool.bench import limits
from woqtool.bench.speculation import time_speculation
from woqtool.engines.interface import Decoding, Engine
from woqtool.engines.native.config import read_decoder_config
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.speculation.loading import load_with_speculator
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.families.specs import ExpertsSpec
from woqtool.quant.layer import bits_per_weight
from woqtool.runtime import hardware, sycl
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.opening import open_model_file
from woqtool.tokenization.interface import Tokens


def run(
    path: str | Path,
    options: RuntimeOptions,
    speculation: SpeculationOptions,
    prompt_tokens: int,
    new_tokens: int,
    repeats: int,
    sequences: int = 1,
) -> dict[str, Any]:
    for option, value in (("--prompt-tokens", prompt_tokens), ("--new-tokens", new_tokens), ("--repeats", repeats)):
        require(option, value, whole(most=2**22))
    require("--sequences", sequences, whole(most=256))
    started = time.perf_counter()
    file = open_model_file(path)
    engine, speculator = load_with_speculator(file, options, speculation)
    load_seconds = time.perf_counter() - started
    context = options.context or engine.max_context
    if context and prompt_tokens + new_tokens > context:
        raise InputError(
            f"This takes {prompt_tokens + new_tokens} tokens, and the context holds {context}. Lower --prompt-tokens."
        )
    prompts = np.random.default_rng(0).integers(engine.vocabulary, size=(sequences, prompt_tokens)).tolist()
    _time(engine, [prompts[0][:16]], 1)  # This warm-up starts the threads and touches the workspace.
    timings = []
    with progress("Timing", repeats) as advance:
        for _ in range(repeats):
            timings.append(_time(engine, prompts, new_tokens))
            advance(1)
    prefill, decode = map(statistics.median, zip(*timings, strict=True))
    peak = _peak_memory()  # This must come before the bandwidth test allocates its buffer.
    length = prompt_tokens + new_tokens
    cache_bytes = sequences * engine.decoder.cache_bytes(length) if isinstance(engine, NativeEngine) else None
    # A step reads the weights and the KV cache, which on average holds the prompt and half of the new tokens.
    weights = _weight_bytes(file, sequences) if isinstance(file, Checkpoint) else _gguf_bytes(file, sequences)
    read = weights + (cache_bytes or 0) * (length - new_tokens / 2) / length
    bandwidth = limits.bandwidth(options.resolve()) if engine.runtime["device"] == "cpu" else None
    return {
        "cpu": hardware.cpu_name(),
        "runtime": engine.runtime,
        "file_bytes": file.file_bytes,
        "bits_per_weight": bits_per_weight(file.layers.values()),
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "sequences": sequences,
        "load_seconds": load_seconds,
        "prefill_tokens_per_s": sequences * prompt_tokens / prefill,
        "decode_tokens_per_s": sequences * new_tokens / decode,
        "seconds_to_first_token": prefill,
        "peak_memory_bytes": peak,
        "kv_cache_bytes": cache_bytes,
        "bandwidth_bytes_per_s": bandwidth,
        "decode_bytes_per_s": read * new_tokens / decode,
        "decode_share_of_bandwidth": bandwidth and read * new_tokens / decode / bandwidth,
        "device_bytes": None if bandwidth else sycl.open_device(options.device).handle.counts().allocated_bytes,
        "speculation": time_speculation(engine, speculator, new_tokens, context),
    }


def _time(engine: Engine, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """Returns the seconds until every prompt has its first token, and the seconds for `new_tokens` more."""
    times = {0: time.perf_counter()}

    def never_done(_: int, tokens: Tokens) -> bool:
        times[len(tokens)] = time.perf_counter()
        return False

    engine.generate(prompts, Decoding(new_tokens + 1, never_done, speculator=None))
    return times[1] - times[0], times[new_tokens + 1] - times[1]


def _weight_bytes(checkpoint: Checkpoint, sequences: int) -> float:
    """Returns the bytes of weights that one step reads: all but the embedding tables and the unchosen experts."""
    sizes: dict[str, float] = {name: layer.nbytes for name, layer in checkpoint.layers.items()}
    sizes |= {name: spec.nbytes for name, spec in checkpoint.used_floats.items()}
    with suppress(Unsupported):
        config = read_decoder_config(checkpoint)
        sizes = {name: size for name, size in sizes.items() if name.startswith((config.root, "lm_head"))}
        for experts in config.parts(ExpertsSpec):
            for name in {spec.name for mlp in experts.mlps for spec in (*mlp.up, mlp.down)} & sizes.keys():
                sizes[name] *= 1 - (1 - experts.chosen / len(experts.mlps)) ** sequences
    tables = [size for name, size in sizes.items() if any(word in name for word in ("embed", "wte", "wpe"))]
    shared = [size for name, size in sizes.items() if re.search(r"(embed_tokens|embed_in|embeddings|wte)(\.|$)", name)]
    tied = not any("lm_head" in name for name in sizes)
    return sum(sizes.values()) - sum(tables) + (max(shared, default=0) if tied else 0)


def _gguf_bytes(file: GgufFile, sequences: int) -> float:
    """Returns the same for a GGUF."""
    count, chosen = (file.key(f"{file.architecture}.{key}", int) for key in ("expert_count", "expert_used_count"))
    share = 1 - (1 - chosen / count) ** sequences if count and chosen else 1
    tables = {"per_layer_token_embd.weight", "position_embd.weight"}
    tables |= {"token_embd.weight"} if "output.weight" in file.tensors else set()
    return sum(file.tensors[name].nbytes * (share if "_exps." in name else 1) for name in file.used_tensors() - tables)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's ru_maxrss starts from the parent process's.
    if own := re.search(r"VmHWM:\s*(\d+) kB", hardware.read_setting(Path("/proc/self/status"))):
        return 1024 * int(own[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
