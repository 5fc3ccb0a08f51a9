"""Quantizes one weight, given how much its errors matter.

An error E costs tr(G E H E^T). H is the input Hessian, the sum of x^T x over the layer's inputs, as in GPTQ. G is the
output Hessian, the same sum over the gradients at its outputs. It lets later rows make up for earlier ones, as in YAQA
(Tseng et al., 2025).
"""

import math
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from woqtool.calibration.products import Products
from woqtool.methods.gptq.device_search import device_search
from woqtool.methods.gptq.factor import Factor
from woqtool.methods.tensor_grids import Feedback, grouped
from woqtool.quant.grid import Grid, Weight, join_rows
from woqtool.quant.scheme import Scheme
from woqtool.sources.tensors import to_numpy

# Less damping fits the calibration text a little better, and other text worse. This was chosen on single layers of
# SmolLM2-1.7B, fitted to WikiText and judged on held-out prose and code.
INPUT_DAMPING = 0.4
# The constants below were tuned on SmolLM2-135M's KL on held-out calibration text, at int3.
OUTPUT_DAMPING = 0.4  # A layer with n > k gets more, since its outputs are seldom active together.
FLOOR = 0.003
DEAD_SHARE = 0.005  # A channel below this share of the 90th percentile counts as nearly dead.
ROW_STAGES = 18  # The rows of one stage are solved in parallel, and can't make up for each other.


class Ordering(NamedTuple):
    """What the order of rounding must respect: each group of columns stays whole, and perhaps in its own order."""

    group_size: int = 1
    sorts_groups: bool = True

    @classmethod
    def of(cls, grid: Grid) -> "Ordering":
        return UNSORTED_GROUPS if grid.keeps_column_order else cls(grid.group_size)


ANY_ORDER = Ordering()
UNSORTED_GROUPS = Ordering(32, sorts_groups=False)  # This order suits every type of GGUF.


class DampedHessian:
    """A Hessian that is damped and factored, with its largest diagonal entries first."""

    def __init__(
        self, hessian: Tensor, damping: float, floor: float, products: Products, ordering: Ordering = ANY_ORDER
    ) -> None:
        """Each diagonal entry grows by `damping` times itself, plus `floor` times a typical entry."""
        self.unit = _typical(hessian.diagonal().cpu())
        self.extra_damping = False
        while True:
            self.matrix = hessian / self.unit
            self.matrix.diagonal().mul_(1 + damping).add_(floor)
            if factor := Factor.of(self.matrix, _largest_first(self.matrix.diagonal(), ordering), products):
                break
            damping, floor, self.extra_damping = 10 * damping, 10 * floor, True
        self.factor = factor

    @classmethod
    def of_inputs(cls, hessian: Tensor, tokens: int, products: Products, ordering: Ordering = ANY_ORDER) -> Self:
        """Damps an input Hessian more if it has few tokens, since more of its correlations are then chance."""
        chance = len(hessian) / tokens
        starved = chance > 1  # With fewer tokens than channels, even the diagonal is unreliable.
        floor = chance**2 if starved else FLOOR * (1 + 10 * chance)
        damped = cls(hessian, INPUT_DAMPING + chance, floor, products, ordering)
        damped.extra_damping |= starved
        return damped

    @cached_property
    def feedback(self) -> Feedback:
        return Feedback(self.matrix, self.factor.order, self.factor.shares(), self.factor.pivots())

    def divide(self, values: Tensor) -> Tensor:
        """Returns values @ inverse(the damped Hessian)."""
        return self.factor.divide(values).div_(self.unit)


def _typical(diagonal: Tensor) -> float:
    """Returns the median of the live channels. A mean won't do: a few channels can be a million times the rest.

    If most channels are nearly dead, their median would damp nothing, and their weights would grow without bound to
    make up for the others' errors.
    """
    positive = diagonal[diagonal > 0]
    least_live = DEAD_SHARE * positive.quantile(0.9)
    live = positive if positive.median() >= least_live else positive[positive >= least_live]
    return max(float(live.median()), 1e-12 * float(diagonal.max()))


def _levelled(hessian: Tensor) -> Tensor:
    """Adds the mean of the diagonal to each of its entries, so that no channel counts as dead."""
    levelled = hessian.clone()
    levelled.diagonal().add_(hessian.diagonal().mean())
    return levelled


def _largest_first(sizes: Tensor, ordering: Ordering) -> Tensor:
    runs, within = grouped(sizes[None], ordering.group_size)[0].sort(descending=True, stable=True)
    order = runs.sum(1).argsort(descending=True, stable=True)
    within = within if ordering.sorts_groups else within.sort().values
    columns = (order[:, None] * ordering.group_size + within[order]).flatten()
    return columns[columns < len(sizes)]


def is_usable(hessian: Tensor) -> bool:
    return 1e-30 < float(hessian.diagonal().double().mean()) < math.inf  # No entry is larger than the diagonal's.


class Solver:
    """Solves the weights that share one input, and so one input Hessian."""

    def __init__(
        self, hessian: Tensor, tokens: int, products: Products, quick: bool = False, ordering: Ordering | None = None
    ) -> None:
        """`tokens` is the number of inputs that `hessian` was summed over. An `ordering` serves every grid, so that the
        Hessian is factored only once."""
        self._ordering = ordering
        self._hessian, self._tokens = hessian, tokens
        self._products, self._quick = products, quick
        self._latest: tuple[Ordering, DampedHessian] | None = None
        self.extra_damping = False

    def solve(self, weights: Tensor, grid: Grid, output_hessian: Tensor | None = None) -> Weight:
        """Returns the weights on `grid`. If nearly all channels are dead, the live ones look like outliers and the dead
        ones are hardly damped. The error then outgrows the weights, so this solves again with all channels damped."""
        found = self._search(weights, grid, output_hessian, self._inputs(grid).feedback)
        if (torch.from_numpy(found.dequantize()).to(weights.device) - weights).norm() > weights.norm():
            feedback = self._damped(_levelled(self._hessian), self._ordering or Ordering.of(grid)).feedback
            found = self._search(weights, grid, None if output_hessian is None else _levelled(output_hessian), feedback)
        return found

    def _search(self, weights: Tensor, grid: Grid, output_hessian: Tensor | None, feedback: Feedback) -> Weight:
        if output_hessian is None or not is_usable(output_hessian):
            return self._search_rows(weights, grid, feedback)
        n = len(weights)
        outputs = DampedHessian(output_hessian, OUTPUT_DAMPING * max(1, n / weights.shape[1]), FLOOR, self._products)
        order, shares = outputs.factor.order, outputs.factor.shares()
        ordered, errors, stages = weights[order], torch.empty_like(weights), []
        step = -(-n // (32 * ROW_STAGES)) * 32
        for start in range(0, n, step):
            rows = slice(start, start + step)
            targets = ordered[rows]
            if start:
                own = torch.linalg.solve_triangular(shares[rows, rows], shares[rows, :start], upper=False)
                targets = targets + self._products.multiply(own, errors[:start].T)
            stages.append(found := self._search_rows(targets, grid, feedback))
            errors[rows] = ordered[rows] - torch.from_numpy(found.dequantize()).to(weights.device)
        return join_rows(stages, weights.shape[1]).rows(order.argsort().cpu().numpy())

    def _search_rows(self, weights: Tensor, grid: Grid, feedback: Feedback) -> Weight:
        products = self._products
        if products.on_device and isinstance(grid, Scheme):  # The other grids have no search for a GPU.
            return device_search(weights, grid, feedback, self._quick)
        return grid.search(to_numpy(weights.cpu()), feedback.arrays, self._quick, products.isa, products.team)

    def solve_rows(self, weights: Tensor, grid: Grid) -> Weight:
        """Solves some rows of a weight that is too large to hold as floats, without an output Hessian."""
        return self._search_rows(weights, grid, self._inputs(grid).feedback)

    def divide(self, values: Tensor, grid: Grid) -> Tensor:
        """Returns values @ inverse(the damped Hessian), by the factor that a solve on `grid` uses."""
        return self._inputs(grid).divide(values)

    def _inputs(self, grid: Grid) -> DampedHessian:
        ordering = self._ordering or Ordering.of(grid)
        if self._latest is None or self._latest[0] != ordering:
            self._latest = None  # Free the old factor first, so that two are never in memory.
            self._latest = ordering, self._damped(self._hessian, ordering)
        return self._latest[1]

    def _damped(self, hessian: Tensor, ordering: Ordering) -> DampedHessian:
        inputs = DampedHessian.of_inputs(hessian, self._tokens, self._products, ordering)
        self.extra_damping |= inputs.extra_damping
        return inputs
