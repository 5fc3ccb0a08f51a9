"""A quantized weight that learns: its scales by Adam, and its codes where the mean gradient is significant."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from woqtool.calibration.products import Products
from woqtool.methods.tensor_grids import grouped, storable
from woqtool.quant.floats import to_float32
from woqtool.quant.gguf.blocks import BlockWeight
from woqtool.quant.grid import LARGEST_FP16, Grid, Rows, Weight
from woqtool.quant.weight import QuantizedWeight, from_codes

# The threshold for moving a code, in standard errors. Millions are tested at once, and nearly all gradients are noise.
SIGNIFICANCE = 4.0
MOST_MOVING_CODES = 4  # On a finer grid, gptq leaves almost no code that a round's gradients can prove wrong.


class Learner(ABC):
    def __init__(self, grid: Grid, steps: Tensor, scales: Tensor, k: int, scale_dtype: str, products: Products) -> None:
        """The weight is `steps`, [n, groups, group size], times `scales`, [n, groups]."""
        self.steps = steps
        self.code_count = grid.level_count
        self.products = products
        self._start, self._k, self._scale_dtype = scales, k, scale_dtype
        device = products.device
        # Gains are logarithms. A row's gain sums all its groups' gradients, and so learns from less text than they can.
        self.group_gains = torch.zeros_like(self._start, requires_grad=True)
        self.row_gains = torch.zeros(len(steps), 1, device=device, requires_grad=True)
        self.moves_codes = self.code_count <= MOST_MOVING_CODES
        if self.moves_codes:
            self._sums, self._squares = (torch.zeros_like(self.steps, dtype=torch.bfloat16) for _ in range(2))
        self._row_curvature = torch.zeros(len(steps), 1, 1, device=device)
        self._column_curvature = torch.zeros(self.steps.shape[1:], device=device)
        self.probing = False

    @abstractmethod
    def weight(self) -> Weight: ...

    @abstractmethod
    def _distances(self, directions: Tensor) -> Tensor:
        """Returns each weight's distance in steps to the next level in its direction, or 0 if there is none."""

    @abstractmethod
    def _move(self, places: Tensor, directions: Tensor) -> None:
        """Moves the code at one place in each row to the next level in that row's direction."""

    def scales(self) -> Tensor:
        """Returns the scales rounded as they will be stored. The gradient passes straight through that rounding."""
        exact = self._start * (self.group_gains + self.row_gains).exp()
        return storable(exact.detach(), self._scale_dtype) + (exact - exact.detach())

    def dense(self, scales: Tensor) -> Tensor:
        return (self.steps * scales[..., None]).flatten(1)[:, : self._k]

    def __call__(self, x: Tensor) -> Tensor:
        return _LearnedProduct.apply(x, self.scales(), self)

    def rows(self, which: Rows) -> Tensor:
        return self.dense(self.scales().detach())[which]

    def accumulate(self, gradient: Tensor) -> None:
        """Accumulates a step's gradient at the weights. While probing, its mean square is the Hessian's diagonal."""
        if self.probing:
            squares = gradient.square()
            self._row_curvature += squares.sum((1, 2), keepdim=True)
            self._column_curvature += squares.sum(0)
        elif self.moves_codes:
            narrow = gradient.bfloat16()
            self._sums += narrow
            self._squares.addcmul_(narrow, narrow)

    def move_codes(self, steps: int, probes: int) -> int:
        """Moves codes to a neighbouring level where the mean gradient significantly outweighs the curvature. At most
        one code of a row moves, since moves in a row interact. Returns how many codes moved."""
        scales = self.scales().detach()[..., None]
        slope = self._sums.float() * scales / steps
        doubt = SIGNIFICANCE * self._squares.float().sqrt() * scales.abs() / steps
        shares = self._column_curvature / (self._column_curvature.sum() + 1e-30)
        curvature = self._row_curvature * shares * scales.square() / (2 * probes)
        directions = -slope.sign().short()
        distances = self._distances(directions)
        best, places = ((slope.abs() - doubt - curvature * distances) * distances).flatten(1).max(dim=1, keepdim=True)
        self._move(places, directions.flatten(1).gather(1, places) * (best > 0))
        return int((best > 0).sum())


class UniformLearner(Learner):
    """A learner on one of woq's own grids. Its steps are code - zero, and 0 past the end of a short last group."""

    def __init__(self, weight: QuantizedWeight, products: Products) -> None:
        self._scheme = scheme = weight.grid
        self._lowest = int(scheme.code_range == "restricted")
        arrays = (weight.codes(), weight.zero_points(), to_float32(weight.scales))
        codes, zeros, scales = (torch.tensor(array, device=products.device) for array in arrays)
        self._zeros = zeros.short()[..., None]
        steps = grouped(codes.short(), min(scheme.group_size, weight.k)) - self._zeros
        steps.view(weight.n, -1)[:, weight.k :] = 0
        super().__init__(scheme, steps, scales, weight.k, scheme.scale_dtype, products)

    def weight(self) -> QuantizedWeight:
        codes = (self.steps + self._zeros).flatten(1)[:, : self._k].byte()
        parts = (codes, self.scales().detach(), self._zeros[..., 0].byte())
        return from_codes(self._scheme, *(part.cpu().numpy() for part in parts))

    def _distances(self, directions: Tensor) -> Tensor:
        codes = self.steps + self._zeros + directions
        return (codes >= self._lowest) & (codes < self.code_count)

    def _move(self, places: Tensor, directions: Tensor) -> None:
        self.steps.flatten(1).scatter_add_(1, places, directions)


class BlockLearner(Learner):
    """A learner on a GGUF grid. A block's two fp16 steps share one gain, and its integer multiples are fixed."""

    def __init__(self, weight: BlockWeight, products: Products) -> None:
        self._first, device = weight, products.device
        self._table = torch.tensor(weight.grid.levels, device=device)
        self._codes = torch.tensor(weight.codes(), device=device)
        scales = torch.tensor(weight.steps, device=device)
        super().__init__(weight.grid, self._in_steps(weight, scales), scales, self._codes.shape[1], "fp16", products)

    def weight(self) -> BlockWeight:
        first, steps = self._first, self.scales().detach().cpu().numpy()
        floor_steps = (first.floor_steps * (steps / first.steps)).clip(-LARGEST_FP16, LARGEST_FP16).astype(np.float16)
        return replace(self._moved(), steps=steps, floor_steps=floor_steps.astype(np.float32))

    def _moved(self) -> BlockWeight:
        return replace(self._first, levels=self._table[self._codes.long()].to(torch.int8).cpu().numpy())

    @staticmethod
    def _in_steps(weight: BlockWeight, scales: Tensor) -> Tensor:
        return torch.from_numpy(weight.dequantize()).to(scales.device).view(*scales.shape, -1) / scales[..., None]

    def _multiples(self) -> Tensor:
        multiples = torch.tensor(self._first.multiples, device=self.products.device)
        return multiples.repeat_interleave(self._first.grid.group_size, dim=1).float()

    def _distances(self, directions: Tensor) -> Tensor:
        codes, multiples = self._codes.long(), self._multiples()
        moved = (codes + directions.flatten(1) * multiples.sign().long()).clamp(0, self.code_count - 1)
        return ((self._table[moved] - self._table[codes]) * multiples).abs().view_as(self.steps)

    def _move(self, places: Tensor, directions: Tensor) -> None:
        moved = self._codes.gather(1, places) + directions * self._multiples().gather(1, places).sign()
        self._codes.scatter_(1, places, moved.byte())
        self.steps = self._in_steps(self._moved(), self._start)


LEARNERS: dict[type, Callable[[Any, Products], Learner]] = {QuantizedWeight: UniformLearner, BlockWeight: BlockLearner}


def learner_of(weight: Weight, products: Products) -> Learner:
    return LEARNERS[type(weight)](weight, products)


class _LearnedProduct(torch.autograd.Function):
    """A learner's product. The weight exists as floats only during the forward or the backward call."""

    @staticmethod
    def forward(context: Any, x: Tensor, scales: Tensor, learner: Learner) -> Tensor:
        context.save_for_backward(x, scales)
        context.learner = learner
        return learner.products.multiply(x, learner.dense(scales))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (x, scales), learner = context.saved_tensors, context.learner
        multiply = learner.products.multiply
        at_inputs = multiply(gradients[0], learner.dense(scales).T) if context.needs_input_grad[0] else None
        at_weights = grouped(multiply(gradients[0].T, x.T), learner.steps.shape[2])
        learner.accumulate(at_weights)
        return at_inputs, at_weights.mul_(learner.steps).sum(2), None
