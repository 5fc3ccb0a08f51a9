"""Times llm-compressor's GPTQ or AutoRound at int3 asym, group 64, on 128 windows of 512 tokens.

Run it from an environment of its own, with `llmcompressor` and `auto-round`: they pin other versions than woq does.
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
arguments = parser.parse_args()

depth = {"num_hidden_layers": arguments.blocks} if arguments.blocks else {}
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **depth)
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
windows = torch.tensor(tokenizer(arguments.text.read_text("utf-8")).input_ids[: 128 * 512]).view(128, 512)

if arguments.peer == "llm-compressor":
    import datasets
    import llmcompressor.modifiers.gptq

    weights = {"num_bits": 3, "symmetric": False, "strategy": "group", "group_size": 64}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"observer": "mse", "actorder": "weight"}}}
    recipe = llmcompressor.modifiers.gptq.GPTQModifier(config_groups=groups, ignore=["lm_head"])
    data = datasets.Dataset.from_dict({"input_ids": windows.tolist()})
    started = time.perf_counter()
    llmcompressor.oneshot(model=model, dataset=data, recipe=recipe, max_seq_length=512, num_calibration_samples=128)
else:
    import auto_round

    started = time.perf_counter()
    auto_round.AutoRound(
        model,
        tokenizer,
        bits=3,
        group_size=64,
        sym=False,
        dataset=list(windows.split(1)),
        nsamples=128,
        seqlen=512,
        batch_size=2,
        amp=torch.cpu._is_avx512_bf16_supported(),
    ).quantize()
print(f"{arguments.peer}: {time.perf_counter() - started:.0f} s for {model.config.num_hidden_layers} blocks")
