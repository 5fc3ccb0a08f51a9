"""Compares prefill and decode speed with llama.cpp and ik_llama.cpp, in alternating runs with the same thread count.

Build both peers for this CPU: a generic build lacks their fast kernels. The first round runs each program at each of
its settings, and later rounds leave out a peer's setting that was far behind the best peer in every phase. The fastest
setting counts for each phase. A mix whose name starts with IQ needs llama-imatrix's output as imatrix.gguf in the
model's folder.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measure import HUGE_PAGES, WOQ, float_gguf, measure
from plots import speed_plot

PAIRS = {
    "Q8_0": "--bits 8 --scheme sym --group-size 32 --head-bits 8",
    "Q4_0": "--bits 4 --scheme sym --group-size 32 --head-bits 4",
    "Q4_K": "--bits 4 --scheme asym --group-size 64 --scale-dtype bf16 --head-bits 4",
    "Q3_K": "--bits 3 --scheme asym --group-size 64 --head-bits 3",
    "Q2_K": "--bits 2 --scheme asym --group-size 32 --head-bits 2",
}
SETTINGS = {"llama.cpp": ["--repack 1", "--repack 0"], "ik_llama.cpp": ["-rtr 1 -mqkv 1", "-rtr 0 -mqkv 1"]}
NEW_TOKENS = 64
FAR_BEHIND = 0.85

Rates = dict[str, float]  # tokens a second, by phase

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a float model's folder; if it is absent, the 1.17B model is made there")
parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's programs")
parser.add_argument("ik_llama_cpp", type=Path, nargs="?", help="the folder of ik_llama.cpp's llama-bench")
parser.add_argument("--types", nargs="+", choices=PAIRS, default=list(PAIRS), help="each against a checkpoint")
parser.add_argument("--same-file", nargs="+", metavar="MIX", help="instead, run llama-quantize's mixes on every side")
parser.add_argument("--depth", type=int, help="time only decoding, after so many tokens, with either type of KV cache")
parser.add_argument("--peer-option", action="append", default=[], help="another setting to try, such as '-fa 0'")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--plot", type=Path, help="an SVG file to write")
arguments = parser.parse_args()
model, threads, depth = arguments.model, arguments.threads, arguments.depth
phases = ("decode",) if depth else ("prefill", "decode")
programs = {"llama.cpp": arguments.llama_cpp, "ik_llama.cpp": arguments.ik_llama_cpp}


def theirs(peer: str, gguf: Path, setting: str) -> Rates:
    test = f"-p 512 -n {NEW_TOKENS}"
    if depth:
        test = f"-p 0 -n {NEW_TOKENS} -d {depth}" if peer == "llama.cpp" else f"-p 0 -n 0 -gp {depth},{NEW_TOKENS}"
    bench = (programs[peer] / "llama-bench", "-m", gguf, "-t", threads, "-r", 1, "-o", "json")
    output = measure(*HUGE_PAGES, *bench, *test.split(), *setting.split()).output
    return dict(zip(phases, (test["avg_ts"] for test in json.loads(output[output.index("[\n") :])), strict=True))


def ours(packed: Path, setting: str) -> Rates:
    rates = {}
    for phase in phases:
        prompt, new = (512, 1) if phase == "prefill" else (depth or 1, NEW_TOKENS)
        bench = (*WOQ, "bench", "model", packed, f"--threads={threads}", "--repeats=1", "--json", *setting.split())
        result = json.loads(
            measure(*bench, "--speculate=off", f"--prompt-tokens={prompt}", f"--new-tokens={new}").output
        )
        rates[phase] = result[f"{phase}_tokens_per_s"]
    decodes.append(result)
    return rates


def run_rounds(runners: dict[str, Callable[[str], Rates]]) -> dict[tuple[str, str], list[Rates]]:
    """Returns the rates of each round, by program and setting."""
    trials = {(name, setting): [run(setting)] for name, run in runners.items() for setting in settings[name]}
    best = {x: max(own[0][x] for (name, _), own in trials.items() if name != "woq") for x in phases}
    for _ in range(arguments.rounds - 1):
        for (name, setting), own in trials.items():
            if name == "woq" or any(own[0][phase] >= FAR_BEHIND * best[phase] for phase in phases):
                own.append(runners[name](setting))
    return trials


def compare(phase: str, trials: dict[tuple[str, str], list[Rates]]) -> dict[str, float]:
    """Prints and returns each program's median rate at its fastest setting."""
    series = {key: [rates[phase] for rates in rounds] for key, rounds in trials.items()}
    rising = sorted(series.items(), key=lambda trial: statistics.median(trial[1]))
    best = {name: [(setting, own) for (other, setting), own in rising if other == name][-1] for name in settings}
    for name, (setting, own) in best.items():
        ratios = [a / b for a, b in zip(best["woq"][1], own, strict=False)]
        rates = f"{statistics.median(own):.1f} tokens/s, from {min(own):.1f} to {max(own):.1f}, {len(own)} rounds"
        lead = f"{statistics.median(ratios):.2f} times that, from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {phase}, {name} {setting}: {rates}; woq has {lead}")
    return {name: statistics.median(own) for name, (_, own) in best.items()}


if not model.exists():
    measure(sys.executable, Path(__file__).with_name("random_model.py"), model)
settings = {"woq": [""]} | {peer: SETTINGS[peer] for peer, folder in programs.items() if folder}
for peer in settings.keys() - {"woq"}:
    options = [*arguments.peer_option, *(["-ctk q8_0 -ctv q8_0"] if depth else [])]
    settings[peer] = [
        *(settings[peer][:1] if depth else settings[peer]),
        *(f"{settings[peer][0]} {x}" for x in options),
    ]
settings["woq"] += ["--kv-dtype int8"] if depth else []
medians: dict[str, dict[str, dict[str, float]]] = {}
for name in arguments.same_file or arguments.types:
    gguf, packed = model / f"{name}.gguf", model / f"{name}.safetensors"
    how: list[object] = ["--pure"]
    if arguments.same_file:
        packed = gguf = model / f"{name}.mix.gguf"
        how = ["--imatrix", model / "imatrix.gguf"] if name.startswith("IQ") else []
    if not gguf.exists():
        measure(arguments.llama_cpp / "llama-quantize", *how, float_gguf(model), gguf, name, threads)
    if not packed.exists():
        measure(*WOQ, "quantize", model, "-o", packed, *PAIRS[name].split())
    print(f"{name}: {packed.stat().st_size / 1e6:.0f} MB against {gguf.stat().st_size / 1e6:.0f} MB")
    decodes: list[dict[str, float]] = []
    peers = {peer: partial(theirs, peer, gguf) for peer in settings if peer != "woq"}
    trials = run_rounds({"woq": partial(ours, packed), **peers})
    for phase in phases:
        medians.setdefault(phase, {})[name] = compare(phase, trials)
    share = statistics.median(run["decode_share_of_bandwidth"] for run in decodes)
    memory = statistics.median(run["peak_memory_bytes"] / run["file_bytes"] for run in decodes)
    print(f"  woq decodes at {share:.0%} of a sustained read, in {memory:.2f} times the file's size", flush=True)
if arguments.plot:
    arguments.plot.write_text(speed_plot(medians), "utf-8")
