"""Times `woq serve` and llama-server under the same load, in alternating runs. Run against_peers.py first."""

import argparse
import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
from measure import WOQ
from servers import running

CLIENTS, REQUESTS, NEW_TOKENS = 8, 16, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="the folder that holds Q4_0.gguf and Q4_0.safetensors")
parser.add_argument("llama_cpp", type=Path, help="the folder of llama-server, built for this CPU")
parser.add_argument("--prompt-tokens", type=int, default=128)
parser.add_argument("--peer-options", default="", help="for llama-server, such as '--no-repack'")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
common = ["--threads", arguments.threads]
peer = ["-m", arguments.model / "Q4_0.gguf", "-np", CLIENTS, "-c", 1280 * CLIENTS, *arguments.peer_options.split()]
COMMANDS = {
    "woq": [*WOQ, "serve", arguments.model / "Q4_0.safetensors", "--served-name=model", *common],
    "llama-server": [arguments.llama_cpp / "llama-server", *peer, *common],
}


def complete(client: openai.OpenAI, prompt: list[int], count: int = NEW_TOKENS) -> tuple[float, int]:
    """Returns the seconds to the first token, and the number of tokens generated."""
    options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True, "cache_salt": "benchmark"}}
    started = time.perf_counter()
    stream = client.completions.create(
        model="model", prompt=prompt, max_tokens=count, temperature=0, stream=True, **options
    )
    times, chunks = zip(*((time.perf_counter(), chunk) for chunk in stream), strict=True)
    return times[0] - started, chunks[-1].usage.completion_tokens


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30000), k=length)


prompts = [prompt(seed + 2, arguments.prompt_tokens) for seed in range(REQUESTS)]
results: dict[str, list[tuple[float, ...]]] = {name: [] for name in COMMANDS}
for _, (name, command) in itertools.product(range(arguments.rounds), COMMANDS.items()):
    with running(command) as client, ThreadPoolExecutor(CLIENTS) as pool:
        started = time.perf_counter()
        waits, counts = zip(*pool.map(partial(complete, client), prompts), strict=True)
        rate = sum(counts) / (time.perf_counter() - started)
        first, _ = complete(client, prompt(0, 1000), 16)
        second, _ = complete(client, prompt(0, 1040), 16)  # This extends the previous prompt, which is cached.
    results[name].append((rate, statistics.median(waits), first, second))
for name, rounds in results.items():
    rate, wait, first, second = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {rate:.1f} tokens/s, the first after {wait:.2f} s; two turns start in {first:.2f} and {second:.2f} s"
    )
print(f"woq has {statistics.median(a[0] / b[0] for a, b in zip(*results.values(), strict=True)):.2f} times the rate")
