"""Writes a GGUF file, a tensor at a time."""

from collections.abc import Callable, Iterator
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
from woqtool.engine.blueprint import HEAD, Blueprint
from woqtool.engine.tokenizer import EmbeddedTokenizer
from woqtool.formats.contents import Contents
from woqtool.formats.gguf_fit import ARCHITECTURES, BLOCK, BLOCK_BYTES, block_type, context_of, read_architecture
from woqtool.formats.gguf_tokenizer import add_tokenizer
from woqtool.formats.packing import fp16_scales, regrouped
from woqtool.progress import progress
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.weight import QuantizedWeight

FLOAT_KINDS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
# From a generation config's key to GGUF's general.sampling.*, and its type there.
SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    byte_shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    heads: int = 0  # if not 0, rows are reordered within so many heads


def write_gguf(checkpoint: Checkpoint, path: Path, name: str) -> None:
    contents = Contents.of(checkpoint)
    blueprint, architecture = read_architecture(contents), ARCHITECTURES[contents.model_type]
    config = contents.resolved("config.json")
    writer = gguf.GGUFWriter(path, architecture)
    tensors = list(_tensors(checkpoint, blueprint, architecture))
    if (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        unscaled = {"rope_type": "default", "rope_theta": config["rope_parameters"]["rope_theta"]}
        factors = np.divide(rope.frequencies(unscaled, blueprint.head_size)[0], blueprint.rope_frequencies)
        tensors.append(Tensor("rope_freqs.weight", "F32", (4 * len(factors),), lambda: factors.astype(np.float32)))
    writer.add_name(name)
    kinds = [tensor.kind for tensor in tensors if tensor.kind in BLOCK_BYTES]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{max(kinds, key=kinds.count)}" if kinds else "ALL_F32"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, blueprint, config)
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
                # llama.cpp's Llama rotates neighbouring pairs, where transformers pairs a head's two halves.
                if tensor.heads:
                    values = values[np.arange(len(values)).reshape(tensor.heads, 2, -1).swapaxes(1, 2).reshape(-1)]
                writer.write_tensor_data(contiguous(values).view(np.uint8))
                advance(size)
    finally:
        writer.close()


def _add_settings(writer: Any, blueprint: Blueprint, config: dict[str, Any]) -> None:
    writer.add_block_count(len(blueprint.windows))
    writer.add_context_length(context_of(blueprint))
    writer.add_embedding_length(blueprint.width)
    writer.add_feed_forward_length(blueprint.mlp_width)
    writer.add_head_count(blueprint.heads)
    writer.add_head_count_kv(blueprint.kv_heads)
    writer.add_key_length(blueprint.head_size)
    writer.add_value_length(blueprint.head_size)
    if blueprint.family.centred_norm:
        writer.add_layer_norm_eps(blueprint.epsilon)
        return
    settings = config["rope_parameters"]
    writer.add_layer_norm_rms_eps(blueprint.epsilon)
    writer.add_rope_dimension_count(blueprint.head_size)
    writer.add_rope_freq_base(float(settings["rope_theta"]))
    if settings["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(settings["rope_type"]))
        writer.add_rope_scaling_factor(float(settings["factor"]))
    if settings["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(settings[rope.ORIGINAL])


def _modules(blueprint: Blueprint) -> Iterator[tuple[str, str]]:
    """Each module's name there and here. The embedding comes first."""
    family = blueprint.family
    yield "token_embd", blueprint.outer(family.embedding)
    yield "position_embd", blueprint.outer(str(family.positions))
    yield "output_norm", blueprint.outer(family.final_norm)
    yield "output", HEAD
    qkv = ("attn_q", "attn_k", "attn_v") if len(family.qkv) == 3 else ("attn_qkv",)
    inner = {"attn_norm": family.attention_norm, "attn_output": family.attention_out, "ffn_norm": family.mlp_norm}
    inner |= zip(qkv, family.qkv, strict=True)
    inner |= zip(("attn_q_norm", "attn_k_norm"), family.head_norms or (), strict=False)
    inner |= zip(("ffn_gate", "ffn_up")[-len(family.up) :], family.up, strict=True)
    for layer in range(len(blueprint.windows)):
        for theirs, ours in (inner | {"ffn_down": family.down}).items():
            yield f"blk.{layer}.{theirs}", blueprint.inner(layer, ours)


def _tensors(checkpoint: Checkpoint, blueprint: Blueprint, architecture: str) -> Iterator[Tensor]:
    rotated = {"attn_q": blueprint.heads, "attn_k": blueprint.kv_heads} if architecture == "llama" else {}
    for theirs, ours in _modules(blueprint):
        heads = rotated.get(theirs.rpartition(".")[2], 0)
        if ours in checkpoint.layers:
            yield _quantized(checkpoint, checkpoint.layers[ours], f"{theirs}.weight", heads)
        for leaf in ("weight", "bias"):
            if f"{ours}.{leaf}" in checkpoint.floats and f"{ours}.{leaf}" not in checkpoint.ignored:
                flipped = blueprint.family.transposed and theirs.startswith("blk.")
                yield _floats(checkpoint, f"{ours}.{leaf}", f"{theirs}.{leaf}", flipped, heads)


def _floats(checkpoint: Checkpoint, ours: str, theirs: str, flipped: bool, heads: int) -> Tensor:
    spec = checkpoint.floats[ours]
    *rows, columns = spec.shape[::-1] if flipped else spec.shape
    kept = bool(rows) and spec.dtype in FLOAT_NAMES and not theirs.startswith("position")  # the rest must be fp32

    def read() -> NDArray[Any]:
        values = checkpoint.read(ours) if kept else to_float32(checkpoint.read(ours))
        return values.T if flipped else values

    kind, size = (FLOAT_KINDS[FLOAT_NAMES[spec.dtype]], spec.dtype.itemsize) if kept else ("F32", 4)
    return Tensor(theirs, kind, (*rows, columns * size), read, heads)


def _quantized(checkpoint: Checkpoint, layer: fmt.Layer, name: str, heads: int) -> Tensor:
    kind = block_type(layer)
    shape = (layer.n, layer.k // BLOCK * BLOCK_BYTES[kind] if kind else 4 * layer.k)

    def read() -> NDArray[np.uint8]:
        weight, out = checkpoint.weight(layer.name), np.empty(shape, np.uint8)
        for rows in row_runs(TensorSpec(out.dtype, (layer.n, layer.k))):
            out[rows] = (
                _blocks(weight.rows(rows), kind) if kind else contiguous(weight.rows(rows).dequantize()).view(np.uint8)
            )
        return out

    return Tensor(name, kind or "F32", shape, read, heads)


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
