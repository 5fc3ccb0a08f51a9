"""Tiny random models, made by transformers."""

import functools
import json

import tokenizers
import torch
import transformers

from woqtool.evaluation.fidelity import default_text

VOCABULARY = 330
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.08,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED,
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "gemma2": GROUPED | {"head_dim": 24, "final_logit_softcapping": 2.0},
    "cohere": GROUPED,
    "phi3": GROUPED,
    "olmo": GROUPED,
    "gpt_neox": SIZES,
    "falcon": {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4},
    "bloom": {"hidden_size": 96, "n_layer": 2, "n_head": 4},
    "gptj": {"n_embd": 96, "n_layer": 2, "n_head": 4, "rotary_dim": 8, "n_positions": 128},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4},
    "hrm_text": GROUPED | {"head_dim": 24},  # transformers splits its fused weights as it loads them
    "rwkv": {"hidden_size": 64, "num_hidden_layers": 2, "rescale_every": 0},
    "gpt2": {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.08},
    "opt": {
        "hidden_size": 96,
        "ffn_dim": 160,
        "word_embed_proj_dim": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "init_std": 0.08,
    },
}


def sentences(count):
    return [text for text in default_text().split(". ") if 40 < len(text) < 120 and "\n" not in text][:count]


@functools.cache
def _trained_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([default_text()], VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    return trained.to_str()


def tokenizer(bos=False):
    backend = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    if bos:
        special = [("<|endoftext|>", 0)]
        backend.post_processor = tokenizers.processors.TemplateProcessing("<|endoftext|> $A", special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def build(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, GROUPED) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # biases start at 0 and norms at 1, which would hide a lost one
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save(model, folder, bos=False, **changes):
    """`model` is a model, or a family to build one of."""
    (build(model, **changes) if isinstance(model, str) else model).save_pretrained(folder)
    tokenizer(bos).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
