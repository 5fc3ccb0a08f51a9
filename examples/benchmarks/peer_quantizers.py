"""Times llm-compressor's GPTQ or AutoRound with asymmetric groups, on 128 windows of calibration text.

Install `llmcompressor` and `auto-round` in a separate environment, since their pinned dependencies conflict with woq's.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("peer", choices=["llm-compressor", "auto-round"])
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("--blocks", type=int, help="keep only the first blocks: both peers take the same time for each")
parser.add_argument("--bits", type=int, default=3)
parser.add_argument("--group-size", type=int, default=64)
parser.add_argument("--seq-len", type=int, default=512, help="AutoRound's default is 2048")
parser.add_argument("--batch", type=int, default=2, help="AutoRound's, whose default is 8")
parser.add_argument("--save", type=Path, help="a folder for AutoRound's result, as floats")
arguments = parser.parse_args()

length = arguments.seq_len
depth = {"num_hidden_layers": arguments.blocks} if arguments.blocks else {}
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **depth)
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
windows = torch.tensor(tokenizer(arguments.text.read_text("utf-8")).input_ids[: 128 * length]).view(128, length)

if arguments.peer == "llm-compressor":
    import datasets
    import llmcompressor.modifiers.gptq

    weights = {"num_bits": arguments.bits, "symmetric": False, "strategy": "group", "group_size": arguments.group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"observer": "mse", "actorder": "weight"}}}
    recipe = llmcompressor.modifiers.gptq.GPTQModifier(config_groups=groups, ignore=["lm_head"])
    data = datasets.Dataset.from_dict({"input_ids": windows.tolist()})
    started = time.perf_counter()
    llmcompressor.oneshot(model=model, dataset=data, recipe=recipe, max_seq_length=length, num_calibration_samples=128)
else:
    import auto_round

    started = time.perf_counter()
    auto_round.AutoRound(
        model,
        tokenizer,
        bits=arguments.bits,
        group_size=arguments.group_size,
        sym=False,
        dataset=list(windows.split(1)),
        nsamples=128,
        seqlen=length,
        batch_size=arguments.batch,
        amp=torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported(),
    ).quantize()
print(f"{arguments.peer}: {time.perf_counter() - started:.0f} s for {model.config.num_hidden_layers} blocks")
if arguments.save:
    model.save_pretrained(arguments.save)
    tokenizer.save_pretrained(arguments.save)
