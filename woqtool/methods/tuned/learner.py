"""A quantized weight that learns: its scales by Adam, and its codes by the evidence that gradients gather."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from woqtool.calibration.products import Products, Rows
from woqtool.quant.floats import to_float32
from woqtool.quant.weight import QuantizedWeight, from_codes

SCALE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# In standard errors. Millions of codes are tested at once, and nearly all of their gradients are noise.
SIGNIFICANCE = 4.0


class Learner:
    def __init__(self, weight: QuantizedWeight, sym_range: str, products: Products) -> None:
        self.scheme = scheme = weight.scheme
        self.products = products
        self._k = weight.k
        self._group = min(scheme.group_size, weight.k)
        self._lowest = int(scheme.symmetric and sym_range == "restricted")
        device = products.device
        self._zeros = torch.tensor(weight.zero_points(), device=device).short()[..., None]
        # [n, groups, group]: code - zero, and 0 past the end of a short last group
        self.steps = self.grouped(torch.tensor(weight.codes(), device=device).short()) - self._zeros
        self.steps.view(weight.n, -1)[:, weight.k :] = 0
        self._start = torch.tensor(to_float32(weight.scales), device=device)
        # Logarithms. A row's gain gathers all its groups' gradients, and so learns from less text than they can.
        self.group_gains = torch.zeros_like(self._start, requires_grad=True)
        self.row_gains = torch.zeros(weight.n, 1, device=device, requires_grad=True)
        self._sums, self._squares = (torch.zeros_like(self.steps, dtype=torch.bfloat16) for _ in range(2))
        self._row_curvature = torch.zeros(weight.n, 1, 1, device=device)
        self._column_curvature = torch.zeros(self.steps.shape[1:], device=device)
        self.probing = False

    def scales(self) -> Tensor:
        """As they will be stored. The gradient passes straight through that rounding."""
        dtype = SCALE_TYPES[self.scheme.scale_dtype]
        exact = self._start * (self.group_gains + self.row_gains).exp()
        smallest = 2.0**-24 if dtype == torch.float16 else 2.0**-126
        stored = exact.detach().abs().clamp(smallest, torch.finfo(dtype).max).to(dtype).float().copysign(self._start)
        return stored + (exact - exact.detach())

    def dense(self, scales: Tensor) -> Tensor:
        return self.steps.float().mul_(scales[..., None]).flatten(1)[:, : self._k]

    def grouped(self, values: Tensor) -> Tensor:
        padded = functional.pad(values, (0, -self._k % self._group)) if self._k % self._group else values
        return padded.view(len(values), -1, self._group)

    def __call__(self, x: Tensor) -> Tensor:
        return _LearnedProduct.apply(x, self.scales(), self)

    def rows(self, which: Rows) -> Tensor:
        return self.dense(self.scales().detach())[which]

    def gather(self, gradient: Tensor) -> None:
        """A step's gradient at the weights. While probing, its second moment is the loss's curvature."""
        if self.probing:
            squares = gradient.square()
            self._row_curvature += squares.sum((1, 2), keepdim=True)
            self._column_curvature += squares.sum(0)
        else:
            narrow = gradient.bfloat16()
            self._sums += narrow
            self._squares.addcmul_(narrow, narrow)

    def move_codes(self, steps: int, probes: int) -> int:
        """Moves a code to its neighbour where the mean gradient is sure to pay for the curvature. Only each row's best
        moves, since moves in one row interact. Returns how many did."""
        scales = self.scales().detach()[..., None]
        slope = self._sums.float() * scales / steps
        doubt = SIGNIFICANCE * self._squares.float().sqrt() * scales.abs() / steps
        shares = self._column_curvature / (self._column_curvature.sum() + 1e-30)
        gain = slope.abs() - doubt - self._row_curvature * shares * scales.square() / (2 * probes)
        moves = -slope.sign().short()
        codes = self.steps + self._zeros + moves
        gain = gain.where((codes >= self._lowest) & (codes < 2**self.scheme.bits), 0).flatten(1)
        best, where = gain.max(dim=1, keepdim=True)
        self.steps.flatten(1).scatter_add_(1, where, moves.flatten(1).gather(1, where) * (best > 0))
        return int((best > 0).sum())

    def weight(self) -> QuantizedWeight:
        codes = (self.steps + self._zeros).flatten(1)[:, : self._k].byte()
        parts = (codes, self.scales().detach(), self._zeros[..., 0].byte())
        return from_codes(self.scheme, *(part.cpu().numpy() for part in parts))


class _LearnedProduct(torch.autograd.Function):
    """The floats of a weight exist only while it is multiplied, in either direction."""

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
        at_weights = learner.grouped(multiply(gradients[0].T, x.T))
        learner.gather(at_weights)
        return at_inputs, at_weights.mul_(learner.steps).sum(2), None
