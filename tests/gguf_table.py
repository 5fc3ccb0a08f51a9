"""Tries scoring and the audit on real GGUFs: `python -m tests.gguf_table FOLDER`.

FOLDER is the one that examples/benchmarks/gguf_accuracy.py has filled, and llama-quantize must be on PATH.
"""

import re
import sys
from pathlib import Path

import numpy as np

from tests import ggufs
from woqtool.evaluation.divergence import Passage, Reference, measure
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_target

GPT2, SMOL = "GPT-2", "SmolLM2-135M-Instruct"
MODELS = {SMOL: "HuggingFaceTB/SmolLM2-135M-Instruct", GPT2: "openai-community/gpt2"}
# Between them, llama-quantize writes every type that the gguf package decodes. SmolLM2's rows hold few.
KINDS = {
    GPT2: """F16 BF16 Q8_0 Q6_K Q5_K_S Q5_1 Q5_0 Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K_S IQ3_S IQ3_XXS Q2_K_S IQ2_M IQ2_XS
        IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0""",
    SMOL: "Q5_K_M Q4_K_M IQ4_XS Q3_K_M Q2_K",
}
OPTIONS = RuntimeOptions(engine="llama.cpp")


def agreement(folder, source):
    """On llama-perplexity's own tokens, of which it scores the second half of each window."""
    logits = folder / "novels.logits"
    length, _, count = np.fromfile(logits, np.int32, 3, offset=8)
    windows = np.fromfile(logits, np.int32, length * count, offset=20).reshape(count, -1)[:, :-1].tolist()
    passages = [Passage(window, window, length // 2 - 1) for window in windows]
    reference = Reference(source.load(RuntimeOptions()))
    for path in (folder / f"{name}.gguf" for name in ("Q4_K_M", "Q2_K", "gptq/woq-IQ4_XS")):
        theirs = float(
            re.search(r"Mean +KLD: +([\d.]+)", path.with_suffix(".novels.log").read_text("utf-8", "replace"))[1]
        )
        ours = measure("Scoring", passages, open_target(path).load(OPTIONS), reference, None).kl.mean()
        print(f"{path}: KL {ours:.5f}, and {theirs:.5f} by llama-perplexity: {ours / theirs - 1:+.1%}", flush=True)


def sound_files(folder, source):
    for kind in KINDS[folder.name].split():
        if not (path := folder / "all" / f"{kind}.gguf").exists():
            path.parent.mkdir(exist_ok=True)
            ggufs.llama_cpp("llama-quantize", "--imatrix", folder / "imatrix.gguf", folder / "F32.gguf", path, kind)
        print(f"{path}: {open_target(path).audit(source.model, OPTIONS)}", flush=True)


def faults(folder, source):
    for name, (changes, stage, places) in ggufs.five_faults(heads=9, kv_heads=3).items():
        path = ggufs.rewrite(folder / "Q4_K_M.gguf", folder / "faulty.gguf", **changes)
        found = open_target(path).audit(source.model, OPTIONS).findings
        is_located = {(finding.stage, finding.layer) for finding in found} == {(stage, place) for place in places}
        print(f"{name}: {'located' if is_located else 'NOT located'}: {[x.message for x in found]}", flush=True)


if __name__ == "__main__":
    for name, model in MODELS.items():
        for step in (agreement, sound_files, faults) if name == SMOL else (agreement, sound_files):
            step(Path(sys.argv[1], name), open_target(model))
