"""Validates a config for code that runs a model without transformers: each key must be known or idle (no effect)."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from typing import Any

from woqtool.base.errors import Unsupported, first_line

Config = Mapping[str, Any]
KeyPath = tuple[str, ...]  # the path to a key of a config, or to one within its rope_parameters
AllowedValues = Mapping[str, tuple[object, ...]]  # valid values by config key. None also allows an absent key

SLIDING, FULL = "sliding_attention", "full_attention"  # values of `layer_types`

# Fields of transformers' own config classes that don't change what a model computes at inference. Any other key is
# tested when the checkpoint is written, and left out of its resolved config if it changes nothing.
INERT = frozenset(
    """architectures model_type transformers_version dtype vocab_size tie_word_embeddings use_cache bos_token_id
    eos_token_id pad_token_id id2label label2id problem_type return_dict output_attentions output_hidden_states
    chunk_size_feed_forward initializer_range init_std dropout attention_dropout layerdrop attn_pdrop embd_pdrop
    resid_pdrop summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    reorder_and_upcast_attn pretraining_tp output_router_logits router_aux_loss_coef router_jitter_noise
    cache_implementation""".split()  # noqa: SIM905
)
# Other keys that are known to be idle. Older checkpoints hold them, and they spare well-known models that test.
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
# The parameters of each type of RoPE that every family knows. A family lists any others in its `rope_extras`.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "original_max_position_embeddings"),
}
ROPE = "rope_parameters"
# For text, these multimodal models only call their language model.
WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")
CONV1D_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")  # model types whose linears are stored [k, n]


def unknown_keys(config: Config, known: Collection[object]) -> list[KeyPath]:
    """Returns the keys that are neither idle nor in `known`, where a RoPE key is spelled `rope_parameters.KEY`."""
    known = {*known, *INERT, *JUDGED_IDLE, *(key for key in IDLE_WHEN_OFF if not config.get(key))}
    stated = [key for key, value in config.items() if value is not None and not key.startswith("_")]
    paths: list[KeyPath] = [(key,) for key in stated if key not in known]
    for path, rope in _ropes(config) if ROPE in known else ():
        usual = ("rope_type", "type", "rope_theta", *ROPE_KEYS.get(rope["rope_type"], ()))
        unusual = [key for key, value in rope.items() if key not in usual and value is not None]
        if rope["rope_type"] in ROPE_KEYS or f"{ROPE}.{rope['rope_type']}" in known:
            paths += [(*path, key) for key in unusual if f"{ROPE}.{key}" not in known]
        else:
            paths.append((*path, "rope_type"))
    return paths


def _ropes(config: Config) -> list[tuple[KeyPath, Config]]:
    """Returns each set of RoPE parameters with its path. A config has one set, or one for each layer type."""
    rope = config.get(ROPE)
    if not isinstance(rope, dict):
        return []
    if "rope_type" in rope:
        return [((ROPE,), rope)]
    return [((ROPE, kind), one) for kind, one in rope.items() if isinstance(one, dict) and "rope_type" in one]


def rope_of_layer(config: Config, layer: int) -> Config:
    rope = config[ROPE]
    return rope if "rope_type" in rope else rope[config["layer_types"][layer]]


def language_model(config: Config) -> Config:
    """Returns the text config of a multimodal wrapper, and any other config as it is."""
    inner = config.get("text_config")
    if config.get("model_type") not in WRAPPERS or not isinstance(inner, dict):
        return config
    if config["model_type"] == "gemma3" and inner.get("final_logit_softcapping"):
        raise Unsupported("a cap on the logits that the wrapper ignores")
    return inner | {"tie_word_embeddings": config.get("tie_word_embeddings", inner.get("tie_word_embeddings"))}


@contextmanager
def malformed_as_unsupported() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unsupported(f"this config ({type(error).__name__}: {first_line(error)})") from error


def require_known(config: Config, known: Collection[object], fixed: AllowedValues) -> None:
    """Raises Unsupported for a key that is neither idle nor `known`, or a value that `fixed` doesn't allow."""
    if unknown := unknown_keys(config, known):
        *owners, key = unknown[0]
        if key == "rope_type":
            raise Unsupported(f"RoPE scaling of the type {reduce(getitem, unknown[0], config)}")
        raise Unsupported(f"the RoPE parameter {key}" if owners else f"the config's {key}")
    for key, values in fixed.items():
        if config.get(key) not in values:
            raise Unsupported(f"a {config.get('model_type')} whose {key} is {config.get(key)}")


def lfm2_mlp_width(config: Config, stated: int) -> int:
    """Returns the width of LFM2's MLP, which the config's `block_*` keys may adjust from the stated one."""
    if not config["block_auto_adjust_ff_dim"]:
        return stated
    width = int(2 * stated / 3)
    multiple = config["block_multiple_of"]
    if config["block_ffn_dim_multiplier"] is None:
        return width
    return -(-int(config["block_ffn_dim_multiplier"] * width) // multiple) * multiple
