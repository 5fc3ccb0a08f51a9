"""Writes a model of random bf16 weights to a folder. The default is the benchmarks' Llama, with 1.17B weights."""

import argparse
from pathlib import Path

import huggingface_hub
import torch
import transformers

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
UNTIED, TIED = {"tie_word_embeddings": False}, {"tie_word_embeddings": True}
SHAPES = {
    "llama": ((2048, 5632, 22, 32, 4), UNTIED | {"vocab_size": 49152}),
    "llama-7b": ((4096, 11008, 32, 32, 32), UNTIED | {"vocab_size": 49152}),  # Llama 2, with SmolLM2's vocabulary
    # Gemma 3 1B, and Qwen3.5 0.8B.
    "gemma3_text": ((1152, 6912, 26, 4, 1), TIED | {"vocab_size": 262144, "sliding_window": 512}),
    "qwen3_5_text": ((1024, 3584, 24, 8, 2), TIED | {"vocab_size": 248320, "linear_num_value_heads": 16}),
    # Qwen3-30B-A3B, with a twelfth of its layers and a third of its vocabulary.
    "qwen3_moe": ((2048, 6144, 4, 32, 4), UNTIED | {"vocab_size": 49152, "head_dim": 128, "norm_topk_prob": True}),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--shape", choices=SHAPES, default="llama")
parser.add_argument("--device", default="cpu", help="where the weights are drawn")
arguments = parser.parse_args()

sizes, rest = SHAPES[arguments.shape]
common = {"max_position_embeddings": 16384, "bos_token_id": 0, "eos_token_id": 0}
family = arguments.shape.partition("-")[0]
config = transformers.AutoConfig.for_model(family, **dict(zip(KEYS, sizes, strict=True)), **rest, **common)
torch.manual_seed(0)
with torch.device(arguments.device):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(arguments.folder)
for name in ("tokenizer.json", "tokenizer_config.json"):
    path = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    (arguments.folder / name).write_bytes(Path(path).read_bytes())
