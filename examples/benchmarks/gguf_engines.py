"""Compares the native engine with llama.cpp on the same GGUFs: their KL from transformers on the decoded weights, the
greedy tokens in fp32 compute, and the time that `woq eval` takes on LAMBADA."""

import argparse
import json
from pathlib import Path

import numpy as np
from measure import WOQ, measure, novels

from woqtool.engines.interface import Engine, greedy_tokens, to_log_probabilities
from woqtool.engines.torch.decoded_gguf import DecodedEngine
from woqtool.quant.grid import Floats
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.gguf import GgufTarget

PROMPT = "The history of the telescope begins"
WINDOW, NEW_TOKENS = 256, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with lambada_test.jsonl")
parser.add_argument("files", type=Path, nargs="+")
parser.add_argument("--windows", type=int, default=4, help="for KL; 0 leaves out accuracy")
parser.add_argument("--limit", type=int, default=500, help="passages of LAMBADA; 0 leaves out the timing")
parser.add_argument("--threads", type=int, default=2)
arguments = parser.parse_args()


def log_probabilities(engine: Engine, sequences: list[list[int]], scored: list[int]) -> Floats:
    return to_log_probabilities(engine.logits(engine.hidden(sequences, scored)))


def accuracy(target: GgufTarget) -> None:
    exact = target.load(RuntimeOptions("fp32", engine="native", threads=arguments.threads))
    prompt, text = exact.tokenizer.encode(PROMPT), exact.tokenizer.encode(novels(arguments.data)[:100_000])
    written = greedy_tokens(exact, [prompt], NEW_TOKENS)[0]
    del exact
    windows = [text[start : start + WINDOW] for start in range(0, arguments.windows * WINDOW, WINDOW)]
    scored = [WINDOW] * len(windows)
    decoded = DecodedEngine.of_file(target.file, arguments.threads, streamed=True)
    both = log_probabilities(decoded, [*windows, prompt + written[:-1]], [*scored, len(written)])
    expected, is_same = both[: -len(written)], both[-len(written) :].argmax(1).tolist() == written
    print(f"  {len(written)} greedy tokens in fp32, {'the same as' if is_same else 'NOT the same as'} transformers'")
    for name in ("native", "llama.cpp"):
        found = log_probabilities(target.load(RuntimeOptions(engine=name, threads=arguments.threads)), windows, scored)
        print(f"  KL of {name}: {(np.exp(expected) * (expected - found)).sum(1).mean():.5f}", flush=True)


def eval_time(path: Path) -> None:
    task = ("--task=lambada_openai", f"--data={arguments.data / 'lambada_test.jsonl'}", f"--limit={arguments.limit}")
    for name in ("native", "llama.cpp"):
        run = measure(*WOQ, "eval", path, *task, f"--engine={name}", f"--threads={arguments.threads}", "--json")
        perplexity = json.loads(run.output)["results"]["lambada_openai"]["perplexity"]
        print(f"  LAMBADA on {name}: {run.seconds:.1f} s, perplexity {perplexity:.3f}", flush=True)


for path in arguments.files:
    print(path.name)
    if arguments.windows:
        accuracy(GgufTarget.at(path))
    if arguments.limit:
        eval_time(path)
