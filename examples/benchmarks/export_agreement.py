"""Compares exports of real models with their checkpoints, in stock transformers and in llama.cpp's programs on PATH."""

import argparse
import itertools
import json
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import woqtool
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import Checkpoint

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
WINDOW, WINDOWS = 256, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
arguments = parser.parse_args()


def in_llama_cpp(model: str, head_bits: int | str, folder: Path) -> None:
    path, gguf, text, logits = (folder / name for name in ("packed", "model.gguf", "text", "logits"))
    woqtool.quantize(model, path, for_="gguf", head_bits=head_bits, force=True)
    woqtool.export(path, gguf, format="gguf", force=True)
    text.write_text(arguments.text.read_text("utf-8")[:20_000].rstrip(), "utf-8")
    common = ["-m", str(gguf), "-f", str(text), "--no-escape"]
    tokens = json.loads(subprocess.check_output(["llama-tokenize", *common, "--ids"], stderr=subprocess.DEVNULL))
    sizes = f"-c {WINDOW} -b {WINDOW} --chunks {WINDOWS} -t {torch.get_num_threads()}".split()
    subprocess.run(["llama-perplexity", *common, *sizes, "--save-all-logits", logits], capture_output=True, check=True)

    engine, scored = load_checkpoint_engine(Checkpoint(path), RuntimeOptions(compute="fp32")), WINDOW // 2 - 1
    windows = np.reshape(tokens[: WINDOW * WINDOWS], (WINDOWS, WINDOW))  # only their second halves are scored
    targets, rows = windows[:, -scored:].reshape(-1), np.arange(WINDOWS * scored)
    ours = engine.score(engine.hidden(windows[:, :-1].tolist(), [scored] * WINDOWS), rows, targets)[0]
    # llama-perplexity saves a position's log-probabilities as 16-bit steps above a floor, which is at most 16 below
    # their maximum. A token at the floor may have been clipped, so it is left out.
    saved = np.fromfile(logits, np.uint16, offset=20 + 4 * windows.size).reshape(len(rows), -1)
    grid = saved[:, :4].copy().view(np.float32)
    theirs = saved[rows, 4 + targets] * grid[:, 0] + grid[:, 1]
    kept = saved[rows, 4 + targets] > 0
    same = tokens == engine.tokenizer.encode(text.read_text("utf-8"))
    print(
        f"{model} as GGUF: the same {len(tokens):,} tokens: {same}; "
        f"perplexity {math.exp(-theirs[kept].mean()):.3f} there, {math.exp(-ours[kept].mean()):.3f} here, "
        f"over {kept.sum()} tokens",
        flush=True,
    )


def in_transformers(bits: int, scheme: str, folder: Path) -> None:
    checkpoint = Checkpoint(woqtool.quantize(SMOL, folder / "packed", bits=bits, scheme=scheme, force=True).path)
    woqtool.export(checkpoint.path, folder / "out", format="compressed-tensors", force=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "out", dtype=torch.float32)
    model(torch.tensor([[1]]))  # The first forward pass dequantizes the weights.
    loaded = {name: model.get_submodule(name).weight.detach() for name in checkpoint.layers}
    equal = all(np.array_equal(loaded[name], checkpoint.weight(name).dequantize()) for name in loaded)
    print(f"int{bits} {scheme} as compressed-tensors: equal: {equal}", flush=True)


with tempfile.TemporaryDirectory() as name:
    in_llama_cpp(SMOL, 8, Path(name))
    in_llama_cpp(GPT2, "none", Path(name))
    for width, kind in itertools.product((2, 3, 4, 8), ("sym", "asym")):
        in_transformers(width, kind, Path(name))
