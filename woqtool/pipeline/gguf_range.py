"""Refuses a tensor that a GGUF can't hold, since all of its types store their scales in fp16."""

from typing import TYPE_CHECKING

import numpy as np

from woqtool.audit.gguf.weights import Distance
from woqtool.base.errors import InputError
from woqtool.pipeline.scale_range import SCREENED_ROWS, may_underflow
from woqtool.quant.block_types import F16, MXFP4, BlockType
from woqtool.quant.blocks import OUT_OF_RANGE_ADVICE, round_blocks, within_fp16
from woqtool.runtime.options import Runtime
from woqtool.sources.gguf_places import source_rows
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.header import TensorInfo
from woqtool.storage.gguf.names import Place

if TYPE_CHECKING:
    from woqtool.pipeline.gguf_plan import GgufPlan

MOST_F16_ERROR = 0.02  # The audit lets Q8_0 be about this far from its source.


def require_no_gguf_overflow(source: SourceModel, plan: "GgufPlan") -> None:
    """Plain rounding checks this as it writes. A method would only clip such weights, hours later."""
    for place in _matrices(plan):
        for expert, rows in place.pieces():
            within_fp16(place.ours, source_rows(source, place, expert, rows))


def require_no_gguf_underflow(source: SourceModel, plan: "GgufPlan", runtime: Runtime) -> None:
    """A tensor is refused if plain rounding would leave it further from its source than the audit allows."""
    for place in _matrices(plan):
        kind = plan.kinds[place]
        if not may_underflow(source_rows(source, place, 0, slice(0, SCREENED_ROWS)), kind.steps_to_largest):
            continue
        distance = _rounded_distance(source, place, kind, runtime)
        if distance.relative > MOST_F16_ERROR if kind == F16 else distance.beyond_rounding():
            fits_f16 = _rounded_distance(source, place, F16, runtime).relative <= MOST_F16_ERROR
            advice = f"Keep it in F16 with --skip {place.ours.removesuffix('.weight')}"
            raise InputError(
                f"{place.ours} is too small for the 16-bit floats of {kind.name}, which would move it by "
                f"{distance.relative:.0%}. {advice if fits_f16 else OUT_OF_RANGE_ADVICE}"
            )


def _matrices(plan: "GgufPlan") -> list[Place]:
    return [place for place, kind in plan.kinds.items() if place.is_matrix and kind != MXFP4]


def _rounded_distance(source: SourceModel, place: Place, kind: BlockType, runtime: Runtime) -> Distance:
    size, team = kind.row_bytes(int(np.prod(place.shape))), runtime.team()
    distance = Distance(TensorInfo(place.theirs, kind.name, place.shape, 0, size))
    for expert, rows in place.pieces():
        values = within_fp16(place.ours, source_rows(source, place, expert, rows))
        if kind == F16:
            distance.add(values, values.astype(np.float16).astype(np.float32))
        else:
            distance.add(values, round_blocks(place.ours, values, kind, runtime.isa, team).dequantize())
    return distance
