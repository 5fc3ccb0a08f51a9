"""The solver's device, and the large matrix products that run on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from woqtool import _native
from woqtool.base.errors import Lacking
from woqtool.quant.grid import Rows
from woqtool.runtime.options import Runtime

MIRRORED_ROWS = 128  # This many rows of a Hessian stay in the cache while they are transposed.

Prepared = Tensor | _native.Operand


def solver_device(name: str) -> torch.device:
    if name != "cpu" and not getattr(torch, name).is_available():
        raise Lacking(
            f"torch {torch.__version__} finds no {name} device. Install a build of torch for {name.upper()} "
            "and its driver, or use --solver-device cpu."
        )
    return torch.device(name)


@contextmanager
def _tensor_cores() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


class Products:
    """Matrix products: woq's own on x86, in 16 bits, and otherwise torch's, in TF32 on CUDA and fp32 elsewhere."""

    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        self.device = device
        self.on_device = device.type != "cpu"
        self.isa = runtime.isa
        self.team = runtime.team(beside_torch=True)
        self._native = not self.on_device and _native.has_product(runtime.isa)

    def prepare(self, values: Prepared) -> Prepared:
        """Returns the matrix in the form that `multiply` reads, which saves work if it is used more than once."""
        if not self._native or not isinstance(values, Tensor):
            return values
        return _native.Operand(values.detach().numpy(), self.isa, self.team)

    def multiply(self, a: Prepared, b: Prepared, into: Tensor | None = None, lower: bool = False) -> Tensor:
        """Returns a @ b.T, added to `into` if that is given. With `lower`, only the lower triangle is valid."""
        left: Any = self.prepare(a)
        right: Any = left if b is a else self.prepare(b)
        if not self._native:
            with _tensor_cores():
                return left @ right.T if into is None else into.addmm_(left, right.T)
        out = torch.empty(len(left), len(right)) if into is None else into
        left.multiply(right, out.numpy(), into is not None, lower, self.team)
        return out


class Gram:
    """Accumulates a Hessian: the sum of x^T x over batches x of [tokens, width]."""

    def __init__(self, width: int, products: Products) -> None:
        self._products = products
        self._lower = torch.zeros(width, width, device=products.device)
        self.tokens = 0

    def add(self, x: Tensor) -> Prepared:
        """Adds a batch, and returns x.T prepared for another product."""
        columns = self._products.prepare(x.detach().T)
        self._products.multiply(columns, columns, self._lower, lower=True)
        self.tokens += len(x)
        return columns

    def hessian(self) -> Tensor:
        """Returns the sum so far, which a later `add` overwrites."""
        matrix = self._lower
        for start in range(0, len(matrix), MIRRORED_ROWS):
            band = slice(start, start + MIRRORED_ROWS)
            matrix[band, band] = matrix[band, band].tril() + matrix[band, band].tril(-1).T
            matrix[:start, band] = matrix[band, :start].T
        return matrix


class Dense:
    """A fixed [n, k] weight that gradients pass through. `read` returns its rows on the CPU.

    It is expanded to floats in `runs` of rows, and with `keep` each run stays prepared for the next product."""

    def __init__(self, runs: list[slice], read: Callable[[Rows], Tensor], products: Products, keep: bool) -> None:
        self._read = read
        self.products = products
        self._keep = keep
        self.runs = runs
        self._prepared: dict[tuple[int, bool], Prepared] = {}

    def rows(self, which: Rows) -> Tensor:
        return self._read(which).to(self.products.device)

    def __call__(self, x: Tensor) -> Tensor:
        return _DenseProduct.apply(x, self)

    def operand(self, run: slice, transposed: bool) -> Prepared:
        if (operand := self._prepared.get((run.start, transposed))) is None:
            values = self.rows(run)
            operand = self.products.prepare(values.T if transposed else values)
            if self._keep:
                self._prepared[run.start, transposed] = operand
        return operand


class _DenseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Dense) -> Tensor:
        context.weight = weight
        inputs = weight.products.prepare(x)
        parts = [weight.products.multiply(inputs, weight.operand(run, transposed=False)) for run in weight.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        weight, at_inputs = context.weight, None
        for run in weight.runs:
            at_inputs = weight.products.multiply(gradients[0][:, run], weight.operand(run, transposed=True), at_inputs)
        return at_inputs, None
