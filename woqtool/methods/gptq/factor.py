"""The Cholesky factor of a Hessian, made a band of rows at a time so that nearly all the work is in `Products`.

torch's own routines are far slower on AMD's CPUs. The products keep about 12 bits of each value, relative to
the largest near it. So the matrix is first scaled to a diagonal of ones, since its channels differ by far more.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from woqtool.calibration.products import Products

BAND = 256


@dataclass(frozen=True)
class Factor:
    """With its rows and columns in `order`, and each divided by its scale, the matrix is lower.T @ lower."""

    order: Tensor
    scales: Tensor
    lower: Tensor
    products: Products

    @classmethod
    def of(cls, matrix: Tensor, order: Tensor, products: Products) -> Self | None:
        """Returns None if the matrix is not positive definite."""
        scales, lower = matrix.diagonal()[order].sqrt(), torch.zeros_like(matrix)
        for band in reversed(_bands(len(matrix))):
            start, stop = band.start, band.stop
            rest = matrix[order[band]].index_select(1, order[:stop]).div_(scales[band, None]).div_(scales[:stop])
            if stop < len(matrix):
                rest -= products.multiply(lower[stop:, band].T, lower[stop:, :stop].T)
            backwards, failed = torch.linalg.cholesky_ex(rest[:, band].flip(0, 1))
            if failed:
                return None
            lower[band, band] = corner = backwards.flip(0, 1).T
            lower[band, :start] = solve_triangular(corner.T, rest[:, :start], upper=True)
        return cls(order, scales, lower, products)

    def pivots(self) -> Tensor:
        """Returns the diagonal of D, where the ordered matrix is L.T @ D @ L and L has a diagonal of ones."""
        return (self.lower.diagonal() * self.scales).square()

    def shares(self) -> Tensor:
        """Returns that L."""
        return (self.lower * self.scales).div_((self.lower.diagonal() * self.scales)[:, None])

    def divide(self, values: Tensor) -> Tensor:
        """Returns values @ inverse(the matrix)."""
        lower, multiply = self.lower, self.products.multiply
        found = values.index_select(1, self.order).div_(self.scales)
        for band in reversed(_bands(len(lower))):
            if band.stop < len(lower):
                found[:, band] -= multiply(found[:, band.stop :], lower[band.stop :, band].T)
            found[:, band] = solve_triangular(lower[band, band], found[:, band], upper=False, left=False)
        for band in _bands(len(lower)):
            if band.start:
                found[:, band] -= multiply(found[:, : band.start], lower[band, : band.start])
            found[:, band] = solve_triangular(lower[band, band].T, found[:, band], upper=True, left=False)
        return found.div_(self.scales).index_select(1, self.order.argsort())


def _bands(size: int) -> list[slice]:
    return [slice(start, min(start + BAND, size)) for start in range(0, size, BAND)]
