"""GPTQ: the transposes of our tensors, fp16 scales, and each input's group in `g_idx`. Version 1 stores each zero point
minus one, so it has no safe form for 0, and `gptq_v2` stores the zero point itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from woqtool.formats import vllm
from woqtool.formats.fit import Fit
from woqtool.formats.packing import Arrays, Incoming, common_group, fp16_scales, note_regrouping, plain_fit, regrouped
from woqtool.quant.floats import contiguous
from woqtool.quant.packing import pack, packed_words, unpack
from woqtool.quant.scheme import GROUP_UNIT
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint.contents import Contents
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.safetensors import TensorSpec

CONVENTIONS = ("gptq", "gptq_v2")
WORDS, HALVES = np.dtype(np.int32), np.dtype(np.float16)


def assess(contents: Contents) -> Fit:
    writer = Writer(contents)
    linears = writer.packed
    fit = plain_fit(contents, writer)
    if skipped := contents.skipped:
        fit.problems.append(
            f"Its loaders expect every linear of a block packed, and not {skipped[0]}. Leave out --skip."
        )
    others = [layer for layer in linears if layer.grid.bits != linears[0].grid.bits]
    fit.refuse(others, "It has one width for all layers", "Quantize with --bits, or use --format compressed-tensors.")
    ragged = [layer for layer in linears if layer.k % GROUP_UNIT or layer.n * layer.grid.bits % 32]
    fit.refuse(ragged, "It needs sides that are multiples of 32", "Use --format compressed-tensors.")
    if any(layer.n % GROUP_UNIT for layer in linears):
        fit.notes.append("Some layers' outputs are no multiple of 32, which older loaders refuse.")
    fit.note_experts(contents)
    fit.need_fp16_scales(linears)
    note_regrouping(fit, linears, common_group(linears))
    fit.note_float_ends(contents)
    if not all(layer.grid.symmetric for layer in linears):
        fit.notes.append("Groups whose zero point is 0 are mirrored. GPTQModel's fast kernels need --scheme sym.")
    fit.loads_in(["transformers", "GPTQModel"], vllm.gptq_refusal(linears))
    return fit


class Writer:
    """Writes version 1 of the format, which most loaders read."""

    def __init__(self, contents: Contents) -> None:
        self.packed: Sequence[PackedLayer] = contents.block_linears
        self._group = common_group(self.packed)

    def specs(self, layer: PackedLayer) -> dict[str, TensorSpec]:
        bits, groups = layer.grid.bits, layer.k // (self._group or layer.k)
        return {
            "qweight": TensorSpec(WORDS, (packed_words(layer.k, bits), layer.n)),
            "qzeros": TensorSpec(WORDS, (groups, packed_words(layer.n, bits))),
            "scales": TensorSpec(HALVES, (groups, layer.n)),
            "g_idx": TensorSpec(WORDS, (layer.k,)),
        }

    def encode(self, weight: QuantizedWeight) -> Arrays:
        weight = regrouped(weight, self._group)
        bits, size, top = weight.grid.bits, weight.grid.group_size, np.uint8(2**weight.grid.bits - 1)
        zeros, scales, packed = weight.zero_points(), fp16_scales(weight), weight.packed
        g_idx = np.arange(weight.k, dtype=np.int32) // size
        mirrored = zeros == 0  # (code - 0) * scale is ((top - code) - top) * -scale
        if mirrored.any() or weight.order is not None:
            codes = weight.codes() ^ np.repeat(mirrored * top, size, axis=1)
            if weight.order is not None:
                places = np.argsort(weight.order)
                codes, g_idx = codes[:, places], g_idx[places]
            packed = pack(codes, bits)
        return {
            "qweight": packed.T,
            "qzeros": pack((np.where(mirrored, top, zeros) - 1).T, bits),
            "scales": np.where(mirrored, -scales, scales).T,
            "g_idx": g_idx,
        }

    def config(self, layers: Sequence[PackedLayer], unpacked: Sequence[str]) -> dict[str, Any]:
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": layers[0].grid.bits,
            "group_size": self._group or -1,
            "sym": all(layer.grid.symmetric for layer in layers),
            "desc_act": any(layer.permuted for layer in layers),
            "lm_head": False,
        }


class Reader:
    suffixes = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Mapping[str, Any], convention: str) -> None:
        self._config = config
        self._offset = int(convention == "gptq")
        # GPTQModel subtracts the ones from a whole packed word, so a zero point of 0 borrows from its neighbour.
        self._borrows = self._offset and "gptqmodel" in str(config.get("meta")).lower()

    def decode(self, module: Incoming) -> QuantizedWeight:
        """Returns the module's weight. Its width follows from its shape, since some writers vary it by layer."""
        n, k, rows = module.n, module.k, module.specs["qweight"].shape[:1]
        declared = self._config.get("bits")
        fits = type(declared) is int and rows == (packed_words(k, declared),)
        bits = module.require_width(declared if fits or not rows else rows[0] * 32 // k)
        scales = contiguous(np.atleast_2d(module.floats("scales")).T)
        words = module.words("qzeros", (scales.shape[1], packed_words(n, bits)))
        if self._borrows and bits != 3:
            ones = np.uint32((2**32 - 1) // (2**bits - 1))
            zeros = unpack((words.view(np.uint32) + ones).view(np.int32), bits, n)
        else:
            zeros = (unpack(words, bits, n) + np.uint8(self._offset)) & np.uint8(2**bits - 1)
        packed = contiguous(module.words("qweight", (packed_words(k, bits), n)).T)
        g_idx = module.read("g_idx") if "g_idx" in module.specs else None
        return module.weight(bits, packed, scales, contiguous(zeros.T), self._config.get("group_size"), g_idx)
