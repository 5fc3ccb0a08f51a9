"""Whether llama.cpp computes this model, and in which of its block types each layer's codes are exact."""

from woqtool.checkpoint.format import Layer
from woqtool.errors import Unsupported
from woqtool.formats.contents import Contents, Fit
from woqtool.formats.gguf.architectures import architecture_of, full_context, read_settings
from woqtool.formats.gguf.tokenizer import tokenizer_kind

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
        architecture = architecture_of(config := contents.resolved("config.json"))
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
    if (context := read_settings(config, architecture)["context_length"]) < full_context(config, architecture):
        fit.notes.append(f"llama.cpp has no sliding window here, so the context is cut to {context:,}.")
    return fit
