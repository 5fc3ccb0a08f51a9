"""Writes a GGUF file, a tensor at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.container import TensorSpec, row_runs
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine import rope
from woqtool.engine.tokenizer import EmbeddedTokenizer
from woqtool.errors import InputError
from woqtool.formats.contents import CONV1D_TYPES, Contents
from woqtool.formats.gguf.architectures import Architecture, architecture_of, read_settings
from woqtool.formats.gguf.fit import BLOCK, BLOCK_BYTES, block_type
from woqtool.formats.gguf.tokenizer import add_tokenizer
from woqtool.formats.packing import fp16_scales, regrouped
from woqtool.progress import progress
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.weight import QuantizedWeight

FLOAT_KINDS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
# Of the modules in the file. llama.cpp takes any order, but an export's bytes stay the same from release to release.
ORDER = """token_embd position_embd output_norm output attn_norm attn_output ffn_norm attn_qkv attn_q attn_k attn_v
    attn_q_norm attn_k_norm ffn_gate ffn_up ffn_down""".split()  # noqa: SIM905
# From a generation config's key to GGUF's general.sampling.*, and its type there.
SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


@dataclass(frozen=True)
class GgufTensor:
    name: str
    kind: str
    byte_shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    heads: int = 0  # if not 0, rows are reordered within so many heads


def write_gguf(checkpoint: Checkpoint, path: Path, name: str) -> None:
    contents = Contents.of(checkpoint)
    architecture = architecture_of(config := contents.resolved("config.json"))
    settings, rotary = read_settings(config, architecture), config.get("rope_parameters") or {}
    writer = gguf.GGUFWriter(path, architecture.name)
    tensors = list(_tensors(checkpoint, architecture, settings, contents.model_type in CONV1D_TYPES))
    if rotary.get("rope_type") == "llama3":
        plain, scaled = (
            rope.frequencies(r, settings["key_length"])[0] for r in (rotary | {"rope_type": "default"}, rotary)
        )
        factors = np.divide(plain, scaled)
        tensors.append(GgufTensor("rope_freqs.weight", "F32", (4 * len(factors),), lambda: factors.astype(np.float32)))
    writer.add_name(name)
    kinds = [tensor.kind for tensor in tensors if tensor.kind in BLOCK_BYTES]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{max(kinds, key=kinds.count)}" if kinds else "ALL_F32"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, settings, rotary)
    generation = checkpoint.json_file(fmt.FILES + "generation_config.json")
    for key, (theirs, kind) in SAMPLING.items():
        if type(value := generation.get(key)) in (int, float):
            getattr(writer, f"add_sampling_{theirs}")(kind(value))
    stops: Any = (generation or config).get("eos_token_id")
    tokenizer, vocabulary = EmbeddedTokenizer(checkpoint), tensors[0].byte_shape[0]
    add_tokenizer(
        writer, contents.resolved("tokenizer.json"), tokenizer, vocabulary, stops if type(stops) is list else [stops]
    )
    sizes = [int(np.prod(tensor.byte_shape)) for tensor in tensors]
    for tensor, size in zip(tensors, sizes, strict=True):
        writer.add_tensor_info(
            tensor.name, tensor.byte_shape, np.dtype(np.uint8), size, gguf.GGMLQuantizationType[tensor.kind]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Exporting", sum(sizes)) as advance:
            for tensor, size in zip(tensors, sizes, strict=True):
                values = tensor.read()
                if tensor.heads:
                    values = values[np.arange(len(values)).reshape(tensor.heads, 2, -1).swapaxes(1, 2).reshape(-1)]
                writer.write_tensor_data(contiguous(values).view(np.uint8))
                advance(size)
    finally:
        writer.close()


def _add_settings(writer: Any, settings: Mapping[str, Any], rotary: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(float(value) if name.endswith("_eps") else value)
    if rotary:
        writer.add_rope_dimension_count(settings["key_length"])
        writer.add_rope_freq_base(float(rotary["rope_theta"]))
    if rotary.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(float(rotary["factor"]))
    if rotary.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rotary[rope.ORIGINAL])


def _tensors(
    checkpoint: Checkpoint, architecture: Architecture, settings: Mapping[str, Any], conv1d: bool
) -> Iterator[GgufTensor]:
    """Under the gguf package's names for them."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(kind, settings["block_count"])
    ours = [*(f"{name}.weight" for name in checkpoint.layers), *checkpoint.used_floats]
    named = {names.get_name(name, (".weight", ".bias")): name for name in ours}
    if None in named:
        raise InputError(f"GGUF has no name for {named[None]} of {checkpoint.path}. Use another --format.")
    rotated = {"attn_q": settings["head_count"], "attn_k": settings["head_count_kv"]}
    for theirs in sorted(named, key=_place):
        heads = rotated.get(theirs.split(".")[-2], 0) if architecture.pairs_neighbours else 0
        if layer := checkpoint.layers.get(named[theirs].removesuffix(".weight")):
            yield _quantized(checkpoint, layer, theirs, heads)
        else:
            yield _floats(checkpoint, named[theirs], theirs, conv1d and theirs.startswith("blk."), heads)


def _place(name: str) -> tuple[int, int, bool]:
    *block, module, leaf = name.split(".")
    return int(block[1]) if block else -1, ORDER.index(module) if module in ORDER else len(ORDER), leaf == "bias"


def _floats(checkpoint: Checkpoint, ours: str, theirs: str, flipped: bool, heads: int) -> GgufTensor:
    spec = checkpoint.floats[ours]
    *rows, columns = spec.shape[::-1] if flipped else spec.shape
    kept = bool(rows) and spec.dtype in FLOAT_NAMES and not theirs.startswith("position")  # the rest must be fp32

    def read() -> NDArray[Any]:
        values = checkpoint.read(ours) if kept else to_float32(checkpoint.read(ours))
        return values.T if flipped else values

    kind, size = (FLOAT_KINDS[FLOAT_NAMES[spec.dtype]], spec.dtype.itemsize) if kept else ("F32", 4)
    return GgufTensor(theirs, kind, (*rows, columns * size), read, heads)


def _quantized(checkpoint: Checkpoint, layer: fmt.Layer, name: str, heads: int) -> GgufTensor:
    kind = block_type(layer)
    shape = (layer.n, layer.k // BLOCK * BLOCK_BYTES[kind] if kind else 4 * layer.k)

    def read() -> NDArray[np.uint8]:
        weight, out = checkpoint.weight(layer.name), np.empty(shape, np.uint8)
        for rows in row_runs(TensorSpec(out.dtype, (layer.n, layer.k))):
            out[rows] = (
                _blocks(weight.rows(rows), kind) if kind else contiguous(weight.rows(rows).dequantize()).view(np.uint8)
            )
        return out

    return GgufTensor(name, kind or "F32", shape, read, heads)


def _blocks(weight: QuantizedWeight, kind: str) -> NDArray[np.uint8]:
    """A block is an fp16 scale, Q5_0's 32 top bits, and then bytes. Below 8 bits, byte j has values j and j + 16."""
    weight = regrouped(weight, BLOCK)
    middle = {"Q4_0": 8, "Q5_0": 16, "Q8_0": 0}[kind]
    codes = weight.codes().reshape(weight.n, -1, BLOCK) - weight.zero_points()[..., None] + np.uint8(middle)
    parts: list[NDArray[Any]] = [fp16_scales(weight)[..., None].view(np.uint8)]
    if kind == "Q5_0":
        parts.append(np.packbits(codes >> 4, axis=2, bitorder="little"))
    parts.append(codes if kind == "Q8_0" else codes[..., :16] & 15 | codes[..., 16:] << 4)
    return np.concatenate(parts, axis=2).reshape(weight.n, -1)
