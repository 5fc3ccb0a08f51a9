"""The interfaces of a quantization grid and of a weight on it, which both file formats implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import InputError

if TYPE_CHECKING:
    from woqtool.quant.distance import Distance

Floats = NDArray[np.float32]
Rows = slice | NDArray[np.intp]
Arrays = Mapping[str, NDArray[Any]]

LARGEST_FP16 = 65504


class Feedback(NamedTuple):
    """How GPTQ passes each column's rounding error on to the columns that are rounded after it."""

    hessian: Floats  # [k, k]
    order: NDArray[np.int32]  # the order in which the columns are rounded
    shares: Floats  # [k, k], in that order: each column's share of each earlier column's error
    pivots: Floats  # the cost of each column's squared error, after the later columns have compensated for it


class Tolerance(NamedTuple):
    """What plain rounding explains of the error in some rows of a weight."""

    squared_error: float  # the expected sum of squared errors
    errors: Floats  # one measure of the error for each small group of weights
    bounds: Floats | float  # the largest value that plain rounding can give each of `errors`


class Weight(ABC):
    """An [n, k] matrix (outputs, inputs) whose values lie on a grid."""

    grid: "Grid"

    @abstractmethod
    def rows(self, which: Rows) -> Self: ...

    @abstractmethod
    def dequantize(self) -> Floats: ...

    def arrays(self) -> Arrays:
        """Returns the weight's codes and scales, each with n rows and in a type that NumPy can save."""
        return {name: value for name, value in vars(self).items() if name != "grid"}


class Grid(ABC):
    """The values that a weight may take: one of woq's own schemes, or one of GGUF's types."""

    group_size: int  # the number of consecutive inputs that share a scale
    least_weight: ClassVar[float] = 0  # the smallest weight magnitude that the scales can represent
    keeps_column_order: ClassVar[bool] = False  # whether a group's columns must be rounded in their own order

    @property
    def level_count(self) -> int:
        """The number of codes. It is 0 for a grid that keeps the source's values, to which no method applies."""
        return 0

    @property
    def fp16_steps(self) -> int:
        """The ratio of a group's largest weight to its fp16 scale, or 0 if the scales have a wider range than fp16."""
        return 0

    @property
    def input_block(self) -> int | None:
        """The number of inputs that share a scale, if the file's runtime rounds the inputs to 8 bits too."""
        return None

    @abstractmethod
    def nbytes(self, n: int, k: int) -> int:
        """Returns the size of the codes, scales and zero points of an [n, k] weight."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Returns the keys under which `woq inspect` reports this grid."""

    @abstractmethod
    def round(self, name: str, values: NDArray[Any], isa: str, team: _native.ThreadTeam) -> Weight:
        """Rounds [n, k] floats to the nearest codes. The result depends on neither the ISA nor the threads.

        Raises InputError, with the tensor's `name`, for values that the grid can't represent.
        """

    def search(self, values: Floats, feedback: Feedback, quick: bool, isa: str, team: _native.ThreadTeam) -> Weight:
        """Finds the codes and scales whose error costs least under the Hessian. A `quick` search tries fewer scales."""
        raise NotImplementedError(f"{self} has no codes")

    def weight(self, arrays: Arrays, k: int) -> Weight:
        """Returns the weight whose `arrays()` these are."""
        raise NotImplementedError(f"{self} has no codes")

    @abstractmethod
    def tolerance(self, source: Floats, error: Floats) -> Tolerance:
        """Estimates rounding's error from the source alone, so that an audit need not trust the stored scales."""

    @abstractmethod
    def beyond_rounding(self, distance: "Distance") -> str | None:
        """Says how a weight is further from its source than plain rounding explains, or returns None if it isn't."""

    @abstractmethod
    def require_no_underflow(self, name: str, rounded_to: "Callable[[Grid], Distance]") -> None:
        """Raises InputError if a tensor is too small for fp16 scales. `rounded_to` rounds that tensor to any grid."""


def join_rows(weights: Sequence[Weight], k: int) -> Weight:
    parts = [weight.arrays() for weight in weights]
    return weights[0].grid.weight({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, k)


def not_finite(name: str) -> InputError:
    return InputError(f"{name} holds NaN or infinity. The source model is damaged: fetch or save it again.")
