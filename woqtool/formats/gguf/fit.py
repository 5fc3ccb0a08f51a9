"""Whether llama.cpp computes this model, and in which of its block types each layer's codes are exact."""

from typing import Any

from woqtool.base.errors import Unsupported
from woqtool.families.config_keys import Config
from woqtool.formats.fit import Fit
from woqtool.quant.gguf.blocks import BlockType
from woqtool.quant.gguf.table import BLOCK_TYPES
from woqtool.storage.checkpoint.contents import Contents
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.gguf.settings import GgufModel, describe
from woqtool.storage.gguf.tokenizer import tokenizer_kind

BLOCK = 32


def block_type(layer: PackedLayer, unit: int = 0) -> BlockType | None:
    """Returns the smallest type that holds a layer's values exactly, in blocks that divide `unit`, or None."""
    scheme, bits = layer.grid, layer.grid.bits
    if layer.k % BLOCK or layer.permuted or (bits == 8 and not scheme.symmetric):
        return None
    if bits == 8:
        return BLOCK_TYPES["Q8_0"]
    if (unit or layer.k) % 256 == 0 and scheme.group_size % 256 == 0:  # a block of 256 has only one free scale
        if bits == 2 or (bits == 3 and scheme.symmetric):
            return BLOCK_TYPES[f"Q{bits}_K"]
        if bits == 4 and not scheme.symmetric:
            return BLOCK_TYPES["Q4_K"]
    if bits < 4 or scheme.symmetric:
        return BLOCK_TYPES["Q4_0"]
    return BLOCK_TYPES["Q4_1" if scheme.scale_dtype == "bf16" else "Q5_0"]


def require_known(config: Config, tokenizer: dict[str, Any]) -> GgufModel:
    """Raises Unsupported for a model or a tokenizer that llama.cpp would run otherwise than transformers does."""
    model = describe(config)
    tokenizer_kind(tokenizer)
    return model


def runtime_notes(config: Config, model: GgufModel, packs_head: bool) -> list[str]:
    notes = []
    if config.get("model_type") == "gpt2" and packs_head:
        notes.append("llama.cpp rounds a packed head's inputs, which costs GPT-2 dearly: use --head-bits none.")
    if (context := model.settings["context_length"]) < model.contexts[1]:
        notes.append(f"llama.cpp has no sliding window here, so the context is cut to {context:,}.")
    if "text_config" in config:
        notes.append("The GGUF has only the language model, and takes no images.")
    return notes


def assess(contents: Contents) -> Fit:
    packed = {layer: kind for layer in contents.layers if (kind := block_type(layer))}
    size = sum(kind.nbytes(layer.n, layer.k) for layer, kind in packed.items())
    fit = Fit(size + contents.float_bytes(list(packed)), runtimes=["llama.cpp", "Ollama"])
    try:
        model = require_known(contents.resolved("config.json"), contents.resolved("tokenizer.json"))
    except Unsupported as feature:
        fit.problems.append(f"woq's GGUF export doesn't cover {feature}. Use another --format.")
        return fit
    loose = [layer for layer in contents.linears if layer not in packed]
    fit.refuse([layer for layer in loose if layer.permuted], "It has no act-order groups", "Use --format gptq.")
    ragged = [layer for layer in loose if layer.k % BLOCK]
    fit.refuse(ragged, "It needs inputs in multiples of 32", "Quantize with --skip for them.")
    fit.refuse([x for x in loose if x.grid.bits == 8], "It has no asymmetric int8", "Quantize with --scheme sym.")
    fit.need_fp16_scales(list(packed))
    if wide := next((kind for x, kind in packed.items() if x.grid.bits == 4 and kind.bits > 4.5), None):
        fit.notes.append(
            f"Asymmetric int4 takes {wide.name}, at {wide.bits:g} bits. "
            "With --scheme sym it is Q4_0: smaller and faster."
        )
    if any(layer.grid.bits < 4 and kind.bits > 4 for layer, kind in packed.items()):
        fit.notes.append("int2 and int3 take Q4_0, at 4.5 bits, so they save nothing here. Quantize with --gguf-type.")
    if len(packed) + len(loose) < len(contents.layers):
        fit.note_float_ends(contents)
    fit.notes += runtime_notes(contents.resolved("config.json"), model, any(x.role != "linear" for x in packed))
    return fit
