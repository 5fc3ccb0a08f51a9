"""Whatever computes a model without transformers must know each key of its config, or know that it has no effect."""

from collections.abc import Collection, Mapping
from typing import Any

from woqtool.errors import Unsupported

Config = Mapping[str, Any]
KeyPath = tuple[str, ...]  # a key of a config, or of its rope_parameters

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
WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")


def unknown_keys(config: Config, known: Collection[object]) -> list[KeyPath]:
    known = {*known, *INERT, *JUDGED_IDLE, *(key for key in IDLE_WHEN_OFF if not config.get(key))}
    stated = [key for key, value in config.items() if value is not None and not key.startswith("_")]
    paths: list[KeyPath] = [(key,) for key in stated if key not in known]
    rope = config.get("rope_parameters")
    if "rope_parameters" in known and isinstance(rope, dict) and rope.get("rope_type") in ROPE_KEYS:
        known = ("rope_type", "type", "rope_theta", *ROPE_KEYS[rope["rope_type"]])
        paths += [("rope_parameters", key) for key in rope if key not in known and rope[key] is not None]
    return paths


def require_known_keys(config: Config, known: Collection[object]) -> None:
    if unknown := unknown_keys(config, known):
        *owners, key = unknown[0]
        raise Unsupported(f"the RoPE parameter {key}" if owners else f"the config's {key}")


def window_by_layer(config: Config, layer: int) -> int | None:
    """As WINDOW_KEYS set it."""
    kind = config["layer_types"][layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise Unsupported(f"the layer type {kind}")
    return config["sliding_window"] if kind == "sliding_attention" else None
