"""AWQ's GEMM layout: 4 bits, packed along the outputs, and shuffled within each word."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.families.config_keys import CONV1D_TYPES
from woqtool.formats import vllm
from woqtool.formats.fit import Fit
from woqtool.formats.packing import Arrays, Incoming, common_group, fp16_scales, note_regrouping, plain_fit, regrouped
from woqtool.quant.floats import contiguous
from woqtool.quant.packing import pack, unpack
from woqtool.quant.scheme import GROUP_UNIT
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint.contents import Contents
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.safetensors import TensorSpec

BITS = 4
SCALED_ACTIVATIONS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")
SHUFFLE = np.array([0, 2, 4, 6, 1, 3, 5, 7])  # the output that each nibble of a word holds


def assess(contents: Contents) -> Fit:
    writer = Writer(contents)
    linears = writer.packed
    fit = plain_fit(contents, writer)
    if contents.model_type in CONV1D_TYPES:
        fit.refuse(linears, "Its loaders don't pack a Conv1D", "Use --format gguf or gptq.")
    if contents.model_type in SCALED_ACTIVATIONS:
        fit.refuse(linears, "Its loaders expect scales for this model's activations", "Use --format gptq.")
    fit.refuse([x for x in linears if x.grid.bits != BITS], "It holds only 4 bits", "Quantize with --bits 4.")
    ragged = [layer for layer in linears if layer.k % GROUP_UNIT or layer.n % 8]
    fit.refuse(ragged, "It needs inputs in multiples of 32, and outputs of 8", "Use --format compressed-tensors.")
    fit.refuse([layer for layer in linears if layer.permuted], "It has no act-order groups", "Use --format gptq.")
    fit.note_experts(contents)
    fit.need_fp16_scales(linears)
    note_regrouping(fit, linears, writer.group)
    fit.note_float_ends(contents)
    fit.loads_in(["transformers"], vllm.group_refusal(linears))
    return fit


def _packed(codes: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Packs codes of [n, columns] into shuffled words of [columns, n / 8]."""
    return pack(codes.reshape(-1, 8, codes.shape[1])[:, SHUFFLE].reshape(codes.shape).T, BITS)


def _unpacked(words: NDArray[np.int32]) -> NDArray[np.uint8]:
    codes = unpack(words, BITS, 8 * words.shape[1]).T
    return contiguous(codes.reshape(-1, 8, len(words))[:, np.argsort(SHUFFLE)].reshape(codes.shape))


class Writer:
    def __init__(self, contents: Contents) -> None:
        self.packed: Sequence[PackedLayer] = contents.linears
        # Not every loader takes per-channel scales, so those are repeated too.
        self.group = common_group(self.packed) or int(np.gcd.reduce([128, *(layer.k for layer in self.packed)]))

    def specs(self, layer: PackedLayer) -> dict[str, TensorSpec]:
        words, groups = np.dtype(np.int32), layer.k // self.group
        return {
            "qweight": TensorSpec(words, (layer.k, layer.n // 8)),
            "qzeros": TensorSpec(words, (groups, layer.n // 8)),
            "scales": TensorSpec(np.dtype(np.float16), (groups, layer.n)),
        }

    def encode(self, weight: QuantizedWeight) -> Arrays:
        weight = regrouped(weight, self.group)
        return {
            "qweight": _packed(weight.codes()),
            "qzeros": _packed(weight.zero_points()),
            "scales": fp16_scales(weight).T,
        }

    def config(self, layers: Sequence[PackedLayer], unpacked: Sequence[str]) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": BITS,
            "group_size": self.group,
            "zero_point": True,
            "modules_to_not_convert": list(unpacked),
        }


class Reader:
    suffixes = ("qweight", "qzeros", "scales")

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._group = config.get("group_size", config.get("q_group_size"))

    def decode(self, module: Incoming) -> QuantizedWeight:
        if module.n % 8:
            raise module.error("its outputs are no multiple of 8")
        scales = contiguous(np.atleast_2d(module.floats("scales")).T)
        codes = _unpacked(module.words("qweight", (module.k, module.n // 8)))
        zeros = _unpacked(module.words("qzeros", (scales.shape[1], module.n // 8)))
        return module.weight(BITS, pack(codes, BITS), scales, zeros, self._group)
