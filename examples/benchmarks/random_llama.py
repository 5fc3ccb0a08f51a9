"""Writes the benchmarks' model to a folder: a Llama of 1.17 billion random bf16 weights."""

import sys
from pathlib import Path

import huggingface_hub
import torch
import transformers

folder = Path(sys.argv[1])
config = transformers.LlamaConfig(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
    vocab_size=49152,
    max_position_embeddings=4096,
    tie_word_embeddings=False,
    bos_token_id=0,
    eos_token_id=0,
)
torch.manual_seed(0)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
for name in ("tokenizer.json", "tokenizer_config.json"):
    (folder / name).write_bytes(Path(huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M", name)).read_bytes())
