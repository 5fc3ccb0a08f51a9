"""Round to nearest."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from woqtool import _native
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight


def round_to_nearest(
    name: str, weights: NDArray[Any], scheme: Scheme, sym_range: str, isa: str, team: _native.ThreadTeam
) -> QuantizedWeight:
    return replace(scheme, sym_range=sym_range).round(name, weights, isa, team)
