"""Quantizes one weight, given how much its errors matter.

An error E costs tr(G E H E^T). H is the second moment of the layer's inputs, as in GPTQ. G is that of the gradient at
its outputs, and lets later rows make up for earlier ones, as in YAQA (Tseng et al., 2025).
"""

import numpy as np
import torch
from torch import Tensor

from woqtool import _native
from woqtool.methods.products import Products
from woqtool.models.tensors import to_numpy
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight, from_codes

# These were chosen by SmolLM2-135M's KL on held-out calibration text, at int3.
INPUT_DAMPING = 0.07
OUTPUT_DAMPING = 1.0
FLOOR = 0.003
TRIALS = 4
SWEEPS = 2
ROW_STAGES = 18  # the rows of one stage are solved side by side, and can't make up for each other


class Moment:
    """A second moment, damped, and factored with its largest diagonal entries first."""

    def __init__(self, total: Tensor, damping: float, floor: float) -> None:
        """A share of each diagonal entry is added to it, and a share of a typical one. That is the median, since a few
        channels can be a million times the rest."""
        diagonal = total.diagonal().cpu()
        self.unit = max(float(diagonal[diagonal > 0].median()), 1e-12 * float(diagonal.max()))
        self.extra_damping = False
        while True:
            self.matrix = total / self.unit
            self.matrix.diagonal().mul_(1 + damping).add_(floor)
            self.order = self.matrix.diagonal().argsort(descending=True, stable=True)
            backwards = self.order.flip(0)
            lower, failed = torch.linalg.cholesky_ex(self.matrix[backwards][:, backwards])
            if not failed:
                break
            damping, floor, self.extra_damping = 10 * damping, 10 * floor, True
        self.upper = lower.flip(0, 1)  # in that order, the matrix is upper @ upper.T

    @classmethod
    def of_inputs(cls, total: Tensor, tokens: int, damping: float = INPUT_DAMPING) -> "Moment":
        """The fewer the tokens, the more of the correlations are chance."""
        chance = len(total) / tokens
        starved = chance > 1  # then the diagonal is no more to be trusted
        moment = cls(total, damping + chance, chance**2 if starved else FLOOR * (1 + 10 * chance))
        moment.extra_damping |= starved
        return moment

    def divide(self, values: Tensor) -> Tensor:
        """values @ inverse(the damped total)."""
        half = torch.linalg.solve_triangular(self.upper.T, values[:, self.order] / self.unit, upper=False, left=False)
        return torch.linalg.solve_triangular(self.upper, half, upper=True, left=False)[:, self.order.argsort()]


def usable(total: Tensor | None) -> bool:
    return total is not None and float(total.diagonal().mean()) > 1e-30 and bool(total.isfinite().all())


class Solver:
    """For the weights that share one input. The search for codes runs in native code, on the CPU."""

    def __init__(self, inputs: Moment, sym_range: str, products: Products, thorough: bool = True) -> None:
        diagonal = inputs.upper.diagonal()
        parts = (inputs.matrix, inputs.order.int(), (inputs.upper / diagonal).T, diagonal.square())
        self._hessian, self._order, self._feedback, self._pivots = (to_numpy(part.cpu()) for part in parts)
        self._sym_range = sym_range
        self._products = products
        self._trials, self._sweeps = (TRIALS, SWEEPS) if thorough else (1, 0)

    def solve(self, weights: Tensor, scheme: Scheme, outputs: Tensor | None = None) -> QuantizedWeight:
        n = len(weights)
        if outputs is None or not usable(outputs):
            return from_codes(scheme, *self._search(weights, scheme))
        moment = Moment(outputs, OUTPUT_DAMPING, FLOOR)
        ordered, errors, stages = weights[moment.order], torch.empty_like(weights), []
        step = -(-n // (32 * ROW_STAGES)) * 32
        for start in range(0, n, step):
            rows = slice(start, start + step)
            targets = ordered[rows]
            if start:
                shares = torch.linalg.solve_triangular(
                    moment.upper[rows, rows].T, moment.upper[:start, rows].T, upper=False
                )
                targets = targets + shares @ errors[:start]
            stages.append(found := self._search(targets, scheme))
            errors[rows] = ordered[rows] - torch.from_numpy(from_codes(scheme, *found).dequantize()).to(weights.device)
        places = moment.order.argsort().cpu().numpy()
        return from_codes(scheme, *(np.concatenate(part)[places] for part in zip(*stages, strict=True)))

    def _search(self, weights: Tensor, scheme: Scheme) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n, k = weights.shape
        groups = (n, scheme.groups(k))
        found = np.empty((n, k), np.uint8), np.empty(groups, np.float32), np.empty(groups, np.uint8)
        _native.search(
            to_numpy(weights.cpu()),
            self._hessian,
            self._order,
            self._feedback,
            self._pivots,
            scheme.bits,
            scheme.group_size,
            self._sym_range if scheme.symmetric else "asym",
            scheme.scale_dtype,
            self._trials,
            self._sweeps,
            *found,
            self._products.isa,
            self._products.executor,
        )
        return found
