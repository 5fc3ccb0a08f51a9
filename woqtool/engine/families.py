"""The model families of the native engine, each a row of data over one decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from woqtool._native import Activation

Config = Mapping[str, Any]
KeyPath = tuple[str, ...]  # a key of a config, or of its rope_parameters


class Unsupported(Exception):
    """Names a feature that the native engine lacks."""


ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}

# Fields of transformers' own config classes that don't change what a model computes at inference. Any other key is
# judged when the checkpoint is written, and left out of its resolved config if it changes nothing.
INERT = frozenset(
    """architectures model_type transformers_version dtype vocab_size tie_word_embeddings use_cache bos_token_id
    eos_token_id pad_token_id id2label label2id problem_type return_dict output_attentions output_hidden_states
    chunk_size_feed_forward initializer_range init_std dropout attention_dropout layerdrop attn_pdrop embd_pdrop
    resid_pdrop summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    reorder_and_upcast_attn pretraining_tp""".split()  # noqa: SIM905
)
# Those that are judged already: earlier checkpoints hold them, and well-known models need not be run to tell.
JUDGED_IDLE = frozenset(
    """torch_dtype sep_token_id unk_token_id decoder_start_token_id output_past task_specific_params prefix
    tokenizer_class auto_map gradient_checkpointing activation_dropout n_ctx is_llama_config transformers.js_config
    output_projection unsloth_version unsloth_fixed""".split()  # noqa: SIM905
)
IDLE_WHEN_OFF = (
    "is_encoder_decoder",
    "add_cross_attention",
    "rope_interleaved",
    "use_mrope",
    "attention_bias",
    "mlp_bias",
)
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Family:
    """A str is a config key, or the name of a module; modules of a layer follow `layer` and its number."""

    root: str
    layer: str
    qkv: tuple[str, ...]
    attention_out: str
    attention_norm: str
    mlp_norm: str
    up: tuple[str, ...]  # two for a gated MLP
    down: str
    final_norm: str
    embedding: str
    keys: Mapping[str, str]  # the config's key for each quantity, where it has one
    biases: tuple[str | bool, ...] = (False, False, False)  # of Q/K/V, of the attention's output, and of the MLP
    centred_norm: bool = False  # LayerNorm, and not RMSNorm
    head_norms: tuple[str, str] | None = None  # of queries and keys
    positions: str | None = None  # a learned table; otherwise RoPE
    position_offset: int = 0
    projections: tuple[str, str] | None = None  # into and out of a stream that is wider than the embedding
    transposed: bool = False  # float layers are stored as [inputs, outputs]
    window: Callable[[Config, int], int | None] = lambda config, layer: None
    score_scale: Callable[[Config, int, int], float] = lambda config, layer, head_size: head_size**-0.5
    # Keys that the functions above read, or whose effect shows in which tensors there are.
    also_known: tuple[str, ...] = ()


def _window_by_layer(config: Config, layer: int) -> int | None:
    kind = config["layer_types"][layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise Unsupported(f"the layer type {kind}")
    return config["sliding_window"] if kind == "sliding_attention" else None


def _gpt2_score_scale(config: Config, layer: int, head_size: int) -> float:
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


_LLAMA: dict[str, Any] = {
    "root": "model",
    "layer": "layers",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": "mlp.down_proj",
    "final_norm": "norm",
    "embedding": "embed_tokens",
    "keys": {
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "mlp_width": "intermediate_size",
        "activation": "hidden_act",
        "epsilon": "rms_norm_eps",
        "context": "max_position_embeddings",
        "rope": "rope_parameters",
    },
}
_QWEN_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")

FAMILIES = {
    "llama": Family(**_LLAMA, biases=("attention_bias", "attention_bias", "mlp_bias")),
    "mistral": Family(**_LLAMA, window=lambda config, _: config["sliding_window"], also_known=("sliding_window",)),
    "qwen2": Family(**_LLAMA, biases=(True, False, False), window=_window_by_layer, also_known=_QWEN_KEYS),
    "qwen3": Family(
        **_LLAMA,
        biases=("attention_bias", "attention_bias", False),
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        window=_window_by_layer,
        also_known=_QWEN_KEYS,
    ),
    "gpt2": Family(
        root="transformer",
        layer="h",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        attention_norm="ln_1",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        final_norm="ln_f",
        embedding="wte",
        keys={
            "width": "n_embd",
            "layers": "n_layer",
            "heads": "n_head",
            "mlp_width": "n_inner",
            "activation": "activation_function",
            "epsilon": "layer_norm_epsilon",
            "context": "n_positions",
        },
        biases=(True, True, True),
        centred_norm=True,
        positions="wpe",
        transposed=True,
        score_scale=_gpt2_score_scale,
        also_known=("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    ),
    "opt": Family(
        root="model.decoder",
        layer="layers",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        attention_norm="self_attn_layer_norm",
        mlp_norm="final_layer_norm",
        up=("fc1",),
        down="fc2",
        final_norm="final_layer_norm",
        embedding="embed_tokens",
        keys={
            "width": "hidden_size",
            "layers": "num_hidden_layers",
            "heads": "num_attention_heads",
            "mlp_width": "ffn_dim",
            "activation": "activation_function",
            "context": "max_position_embeddings",
            "norm_first": "do_layer_norm_before",
            "no_final_norm": "_remove_final_layer_norm",
            "norm_weights": "layer_norm_elementwise_affine",
        },
        biases=("enable_bias",) * 3,
        centred_norm=True,
        positions="embed_positions",
        position_offset=2,
        projections=("project_in", "project_out"),
        also_known=("word_embed_proj_dim",),
    ),
}


def family_of(config: Config) -> Family:
    """Raises Unsupported for a key that it doesn't know, and so can't know to be harmless."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the model type {config.get('model_type')}")
    if unknown := unknown_keys(config):
        *owners, key = unknown[0]
        raise Unsupported(f"the RoPE parameter {key}" if owners else f"the config's {key}")
    return family


def unknown_keys(config: Config) -> list[KeyPath]:
    """None for a family that has no row."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return []
    known = INERT | JUDGED_IDLE | {*family.keys.values(), *family.biases, *family.also_known}
    paths: list[KeyPath] = [
        (key,)
        for key, value in config.items()
        if key not in known and value is not None and not key.startswith("_") and (value or key not in IDLE_WHEN_OFF)
    ]
    rope = config.get("rope_parameters") if "rope" in family.keys else None
    if isinstance(rope, dict) and rope.get("rope_type") in ROPE_KEYS:
        known_in_rope = ("rope_type", "type", "rope_theta", *ROPE_KEYS[rope["rope_type"]])
        paths += [("rope_parameters", key) for key in rope if key not in known_in_rope and rope[key] is not None]
    return paths
