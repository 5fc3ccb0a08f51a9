"""Whether llama.cpp computes this model, and in which of its block types each layer's codes are exact."""

import math

from woqtool import _native
from woqtool.checkpoint.format import Layer
from woqtool.engine.blueprint import Blueprint, account_for_tensors, interpret
from woqtool.engine.families import Config, Unsupported
from woqtool.formats.contents import Contents, Fit
from woqtool.formats.gguf_tokenizer import tokenizer_kind

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
BLOCK = 32
BLOCK_BYTES = {"Q4_0": 18, "Q5_0": 22, "Q8_0": 34}


def block_type(layer: Layer) -> str | None:
    """These types hold code - zero, around a fixed middle. None if none can."""
    bits, symmetric = layer.scheme.bits, layer.scheme.symmetric
    if layer.k % BLOCK or layer.permuted or (bits == 8 and not symmetric):
        return None
    return "Q8_0" if bits == 8 else "Q5_0" if bits == 4 and not symmetric else "Q4_0"


def assess(contents: Contents) -> Fit:
    packed = {layer: kind for layer in contents.layers if (kind := block_type(layer))}
    size = sum(layer.n * layer.k // BLOCK * BLOCK_BYTES[kind] for layer, kind in packed.items())
    fit = Fit(size + contents.float_bytes(list(packed)), runtimes=["llama.cpp", "Ollama"])
    try:
        blueprint = read_architecture(contents)
        tokenizer_kind(contents.resolved("tokenizer.json"))
    except Unsupported as feature:
        fit.problems.append(f"woq's GGUF export doesn't cover {feature}. Use another --format.")
        return fit
    loose = [layer for layer in contents.linears if layer not in packed]
    fit.refuse([layer for layer in loose if layer.permuted], "It has no act-order groups", "Use --format gptq.")
    fit.refuse(
        [x for x in loose if x.k % BLOCK], "It needs inputs in multiples of 32", "Quantize with --skip for them."
    )
    fit.refuse([x for x in loose if x.scheme.bits == 8], "It has no asymmetric int8", "Quantize with --scheme sym.")
    fit.need_fp16_scales(list(packed))
    if "Q5_0" in packed.values():
        fit.notes.append("Asymmetric int4 takes Q5_0, at 5.5 bits. With --scheme sym it is Q4_0: smaller and faster.")
    if any(layer.scheme.bits < 4 for layer in packed):
        fit.notes.append("int2 and int3 take Q4_0, at 4.5 bits, so they save nothing here.")
    if len(packed) + len(loose) < len(contents.layers):
        fit.note_float_ends(contents)
    if contents.model_type == "gpt2" and any(layer.role != "linear" for layer in packed):
        fit.notes.append("llama.cpp rounds a packed head's inputs, which costs GPT-2 dearly: use --head-bits none.")
    if context_of(blueprint) < blueprint.context:
        fit.notes.append(f"llama.cpp has no sliding window here, so the context is cut to {context_of(blueprint):,}.")
    return fit


def context_of(blueprint: Blueprint) -> int:
    return min(length for length in (blueprint.context, *blueprint.windows) if length)


def read_architecture(contents: Contents) -> Blueprint:
    """Raises Unsupported for anything that llama.cpp would compute otherwise than transformers does."""
    config = contents.resolved("config.json")
    architecture = ARCHITECTURES.get(contents.model_type)
    if architecture is None:
        raise Unsupported(f"the model type {contents.model_type}")
    blueprint = interpret(config)
    account_for_tensors({*contents.floats, *(f"{layer.name}.weight" for layer in contents.layers)}, blueprint)
    if blueprint.activation != (_native.Activation.GELU_TANH if architecture == "gpt2" else _native.Activation.SILU):
        raise Unsupported("this activation function")
    if set(blueprint.score_scales) != {blueprint.head_size**-0.5}:
        raise Unsupported("attention scores that are scaled otherwise than by the head's size")
    if architecture == "qwen3" and blueprint.biased:
        raise Unsupported("Qwen3 with biases")
    if architecture in ("qwen2", "gpt2") and blueprint.heads * blueprint.head_size != blueprint.width:
        raise Unsupported("heads that don't add up to the model's width")
    _require_rope(config, architecture)
    return blueprint


def _require_rope(config: Config, architecture: str) -> None:
    rope = config.get("rope_parameters") or {}
    usual: dict[str, float] = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    usual["attention_factor"] = 1 + 0.1 * math.log(max(rope.get("factor") or 1, 1))
    stated = {key: rope[key] for key in usual if rope.get("rope_type") == "yarn" and rope.get(key) is not None}
    unusual = [key for key, value in stated.items() if not math.isclose(value, usual[key], rel_tol=1e-6)]
    if unusual or (rope.get("rope_type") == "llama3" and architecture != "llama"):
        raise Unsupported(f"this model's RoPE scaling ({', '.join(unusual) or 'llama3'})")
