"""Measures the time and peak memory of `--method gptq` on a random Llama, and on a Llama twice as deep.

Options that this script doesn't know are passed to `woq quantize`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from measure import WOQ, measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="calibration text")
parser.add_argument("--blocks", type=int, default=4)
parser.add_argument("--samples", type=int, default=8)
arguments, others = parser.parse_known_args()

like = "HuggingFaceTB/SmolLM2-135M"
for blocks in (arguments.blocks, 2 * arguments.blocks):
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(like, num_hidden_layers=blocks)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(like).save_pretrained(folder)
        options = ("--method", "gptq", "--calibration", arguments.text, "--samples", arguments.samples, "--json")
        run = measure(*WOQ, "quantize", folder, "-o", Path(folder, "out"), *options, *others)
        print(f"{blocks} blocks: {json.loads(run.output)['seconds']:.0f} s, peak {run.peak_bytes / 1e9:.2f} GB")
