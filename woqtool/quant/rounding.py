"""Round to nearest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import InputError
from woqtool.quant.floats import FLOAT_NAMES, FLOAT_TYPES, contiguous, to_float32
from woqtool.quant.packing import packed_words
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight


def round_to_nearest(
    name: str, weights: NDArray[Any], scheme: Scheme, sym_range: str, isa: str, team: _native.ThreadTeam
) -> QuantizedWeight:
    """Quantizes [n, k] floats. The bytes depend on neither the ISA nor the threads. `name` is for errors."""
    weights = contiguous(weights if weights.dtype in FLOAT_NAMES else to_float32(weights))
    n, k = weights.shape
    packed = np.empty((n, packed_words(k, scheme.bits)), np.int32)
    scales = np.empty((n, scheme.groups(k)), FLOAT_TYPES[scheme.scale_dtype])
    zeros = None if scheme.symmetric else np.empty(scales.shape, np.uint8)
    status = _native.round_to_nearest(
        weights.view(np.uint8),
        FLOAT_NAMES[weights.dtype],
        scheme.bits,
        scheme.group_size,
        sym_range if scheme.symmetric else "asym",
        scheme.scale_dtype,
        packed,
        scales.view(np.uint8),
        zeros,
        isa,
        team,
    )
    if status is _native.RoundStatus.WEIGHT_NOT_FINITE:
        raise not_finite(name)
    if status is _native.RoundStatus.SCALE_TOO_LARGE:
        way_out = "Use --scale-dtype bf16, or" if scheme.scale_dtype == "fp16" else "Check the source, or"
        raise InputError(f"{name} needs a scale too large for {scheme.scale_dtype}. {way_out} --skip the layer.")
    return QuantizedWeight(scheme, k, packed, scales, zeros)


def not_finite(name: str) -> InputError:
    return InputError(f"{name} holds NaN or infinity. The source model is damaged: fetch or save it again.")
