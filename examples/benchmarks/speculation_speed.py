"""Times speculation through the servers of woq, llama.cpp and ik_llama.cpp, on the same GGUF and the same prompts.

The servers take turns on each prompt. A rate counts from an answer's first token to its last, and a round's ratio is
the median over its prompts. Each peer first tries all its settings on one prompt, and the fastest of them all goes on.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import yaml
from measure import HUGE_PAGES, WOQ
from servers import running

NEW_TOKENS, CLIENTS = 160, 8
PROMPTS = yaml.safe_load(Path(__file__).with_name("speculation_prompts.yaml").read_text("utf-8"))
DRAFTED_KINDS = ("chat", "code")
LOOKUPS = {
    "llama.cpp": [
        f"--spec-type ngram-simple --spec-ngram-simple-size-n {n} --spec-ngram-simple-size-m {most}"
        for n, most in ((2, 7), (3, 15))
    ],
    "ik_llama.cpp": [
        "--spec-type ngram-simple:ngram_size_n=2,ngram_size_m=7,n_max=7",
        "--spec-type ngram-simple:ngram_size_n=3,ngram_size_m=15,n_max=15",
        "--spec-type suffix:n_max=15,suffix_min_match_len=2",
    ],
}
DRAFTING = ((3, 0), (7, 0.6))  # the most tokens to draft, and the least confidence
DRAFTS = {
    "llama.cpp": [f"--spec-type draft-simple --spec-draft-n-max {n} --spec-draft-p-min {p}" for n, p in DRAFTING],
    "ik_llama.cpp": [f"--spec-type draft:n_max={n},p_min={p}" for n, p in DRAFTING],
}
REPACKING = {"llama.cpp": "", "ik_llama.cpp": "-rtr -mqkv"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a GGUF")
parser.add_argument("draft", type=Path, help="a small GGUF with the same vocabulary")
parser.add_argument("peers", type=Path, nargs="*", help="the llama-server of llama.cpp, and then of ik_llama.cpp")
parser.add_argument("--kinds", nargs="+", choices=[*PROMPTS, "busy"], default=[*PROMPTS, "busy"])
parser.add_argument("--sampled", action="store_true", help="use the model's own temperature, where the default is 0")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
woq = [*WOQ, "serve", arguments.model, "--served-name=model", f"--threads={arguments.threads}"]


def answer(client: openai.OpenAI, prompt: str, seed: int) -> tuple[int, float]:
    """Returns the number of tokens after the first, and the seconds that they took."""
    stream = client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=NEW_TOKENS,
        temperature=openai.omit if arguments.sampled else 0,
        seed=seed,
        stream=True,
        stream_options={"include_usage": True},
    )
    chunks = [(time.perf_counter(), chunk) for chunk in stream]
    first = next(at for at, chunk in chunks if chunk.choices and chunk.choices[0].delta.content)
    return chunks[-1][1].usage.completion_tokens - 1, chunks[-1][0] - first


def rate(client: openai.OpenAI, prompts: list[str], seed: int) -> float:
    """Returns the tokens a second of all the prompts, which are sent at once."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        counts, seconds = zip(*pool.map(lambda prompt: answer(client, prompt, seed), prompts), strict=True)
    return sum(counts) / max(seconds)


def fastest_peer(kind: str) -> dict[str, list[object]]:
    """Returns the command of the peer and the setting that are fastest on the first prompt of that kind."""
    draft, trials = ["-md", arguments.draft] if kind in DRAFTED_KINDS else [], []
    for peer, program in zip(REPACKING, arguments.peers, strict=False):
        for setting in (DRAFTS if draft else LOOKUPS)[peer]:
            options = f"-t {arguments.threads} -c 2048 -np 1 --jinja {REPACKING[peer]} {setting}".split()
            command = [*HUGE_PAGES, program, "-m", arguments.model, *draft, *options]
            with running(command) as client:
                trials.append((rate(client, PROMPTS[kind][:1], 0), f"{peer} {setting}", command))
            print(f"  {trials[-1][1]}: {trials[-1][0]:.1f} tokens/s", flush=True)
    return {name: command for _, name, command in sorted(trials)[-1:]}


def compare(kind: str) -> None:
    commands = {"woq": [*woq, "--draft", arguments.draft] if kind in DRAFTED_KINDS else woq}
    commands["plain"] = [*woq, "--speculate=off"]
    commands |= fastest_peer(kind) if kind in ("edit", *DRAFTED_KINDS) else {}
    batches = [(PROMPTS["prose"] + PROMPTS["chat"])[:CLIENTS]] if kind == "busy" else [[x] for x in PROMPTS[kind]]
    rates: dict[str, list[list[float]]] = {name: [[] for _ in range(arguments.rounds)] for name in commands}
    with ExitStack() as servers:
        clients = {name: servers.enter_context(running(command)) for name, command in commands.items()}
        for turn in range(arguments.rounds):
            for prompts in batches:
                for name, client in clients.items():
                    rates[name][turn].append(rate(client, prompts, turn))
    for name, own in rates.items():
        rounds = zip(rates["woq"], own, strict=True)
        ratios = [statistics.median(a / b for a, b in zip(*pair, strict=True)) for pair in rounds]
        lead = f"woq has {statistics.median(ratios):.2f} times that, from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{kind}, {name}: {statistics.median(map(statistics.median, own)):.1f} tokens/s; {lead}", flush=True)


for kind in arguments.kinds:
    compare(kind)
