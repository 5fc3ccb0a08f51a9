"""Compares a checkpoint's accuracy at default compute with fp32, and its fp32 greedy tokens with transformers'."""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import woqtool
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.evaluation import divergence, fidelity
from woqtool.evaluation.batching import WHOLE
from woqtool.evaluation.settings import EvalSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import Checkpoint

PROMPT = "The history of the telescope begins"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="made from a Hub model")
parser.add_argument("text", type=Path, help="for KL, over its first 8 windows")
parser.add_argument("--limit", type=int, default=500, help="passages of LAMBADA")
arguments = parser.parse_args()
path = arguments.checkpoint
checkpoint = Checkpoint(path)

exact = load_checkpoint_engine(checkpoint, RuntimeOptions("fp32"))
text, settings = arguments.text.read_text("utf-8"), EvalSettings(("fidelity",), limit=8)
for kv_dtype in ("auto", "int8"):
    engine = load_checkpoint_engine(checkpoint, RuntimeOptions(kv_dtype=kv_dtype))
    compared = fidelity.measure(text, engine, divergence.Reference(exact), settings, None, WHOLE)
    print(f"KL from fp32 compute, --kv-dtype {kv_dtype}: {divergence.summarize([compared]).metrics['kl'].value:.4f}")

for compute in ("auto", "fp32"):
    result = woqtool.evaluate(path, "lambada_openai", limit=arguments.limit, compute=compute)
    print(f"LAMBADA perplexity, {compute}: {result.results['lambada_openai']['perplexity']:.2f}")

stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.source["hub_id"], dtype=torch.float32)
for name in checkpoint.layers:
    module, values = stock.get_submodule(name), checkpoint.weight(name).dequantize()
    module.weight.data.copy_(torch.tensor(np.array(values.T if isinstance(module, transformers.Conv1D) else values)))
ids = torch.tensor([exact.tokenizer.encode(PROMPT)])
expected = stock.generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :].tolist()
ours = woqtool.Generator(path, compute="fp32").generate(PROMPT, max_new_tokens=64).token_ids
print(f"{len(ours)} greedy tokens, {'the same as' if ours == expected else 'NOT the same as'} transformers'")
