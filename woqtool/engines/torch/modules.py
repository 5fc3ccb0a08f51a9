"""Torch modules whose weight lives elsewhere: packed on our kernels, or still on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime.options import Runtime
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.sources.tensors import to_numpy, to_torch
from woqtool.storage.safetensors import matrix_runs


def refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "This model's weights are packed, and torch would save it without them. For a folder that transformers loads, "
        "use `woq export --format dense`, or --format compressed-tensors to keep them packed."
    )


class LazyMatrix(Protocol):
    """An [n, k] weight that is never held as floats whole. Its inputs and outputs are fp32."""

    site: Site
    device: torch.device

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Returns x @ weight.T + bias, as [m, n], for x of [m, k]."""

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Returns the weight's rows at m indices, as [m, k]."""


class KernelMatrix:
    device = torch.device("cpu")

    def __init__(self, site: Site, weight: QuantizedWeight, runtime: Runtime) -> None:
        self.site = site
        self._matrix = runtime.matrix(weight, runtime.compute_for(site.role), beside_torch=True)
        self._order = None if weight.order is None else torch.from_numpy(weight.order).long()

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x = x if self._order is None else x[:, self._order]
        return to_torch(self._matrix.multiply(to_numpy(x), None if bias is None else to_numpy(bias)))

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        rows = to_torch(self._matrix.rows(to_numpy(indices.long())))
        return rows if self._order is None else rows[:, self._order.argsort()]


@dataclass(eq=False)
class DiskMatrix:
    """A weight that is read at every use, a few megabytes at a time, which costs little beside a large batch."""

    site: Site
    source: SourceModel
    device = torch.device("cpu")

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        runs = [slice(None)] if self.site.read_whole else matrix_runs(self.site.n, self.site.k)
        out = torch.cat([functional.linear(x, self._read(rows)) for rows in runs], dim=1)
        return out if bias is None else out + bias

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        unique, positions = indices.unique(return_inverse=True)
        return torch.cat([self._read(slice(row, row + 1)) for row in unique.tolist()])[positions]

    def _read(self, rows: slice) -> torch.Tensor:
        return to_torch(self.source.matrix(self.site, rows)).float()


class WeightView(torch.Tensor):
    """A stand-in for a module's `weight` that has its dtype and shape, and takes no memory. For modules with their own
    forward, it sends `linear` and `embedding` to its matrix. Any other operation gets a temporary dense copy."""

    matrix: LazyMatrix
    announced = False

    @staticmethod
    def __new__(cls: Any, matrix: LazyMatrix) -> "WeightView":
        site = matrix.site
        shape = (site.k, site.n) if site.transposed else (site.n, site.k)
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=matrix.device)
        view.matrix = matrix
        return view

    def __deepcopy__(self, memo: Any) -> "WeightView":
        return self  # The weight is immutable.

    __reduce_ex__ = refuse_to_save

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({self.matrix.site.name}, {list(self.shape)})"

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) >= 2 and isinstance(args[1], WeightView) and not args[1].matrix.site.transposed:
            if func is functional.linear:
                return linear(args[0], args[1].matrix, args[2] if len(args) > 2 else kwargs.get("bias"))
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return args[1].matrix.rows(args[0].reshape(-1)).view(*args[0].shape, args[1].matrix.site.k)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], WeightView):
            name = args[0].matrix.site.name
            raise InputError(f"The weight of {name} can't be changed in place. Leave it as floats: --skip {name}")
        args, kwargs = tree_map_only(WeightView, WeightView._dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _dense(self) -> torch.Tensor:
        site = self.matrix.site
        if not WeightView.announced:
            WeightView.announced = True
            notice(f"{site.name}.weight is used directly, so it and its like are expanded to floats at each use.")
        dense = self.matrix.rows(torch.arange(site.n))
        return dense.T if site.transposed else dense


class QuantLinear(nn.Module):
    """Replaces nn.Linear and Conv1D. No gradient passes through a packed weight."""

    def __init__(self, weight: WeightView, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.out_features, self.in_features = weight.matrix.site.n, weight.matrix.site.k

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight.matrix, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ExpertStack(nn.ModuleList):
    """Replaces a 3-D parameter with a QuantLinear for each expert. The model multiplies by `stack[expert]`."""

    def __getitem__(self, index: Any) -> Any:
        return _Expert(super().__getitem__(int(index)))


class _Expert:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.matmul, Tensor.__matmul__) and isinstance(args[1], _Expert):  # a transposed stack
            return args[1].module(args[0])
        if func is not functional.linear:
            raise InputError(
                "This model uses its experts in a way that woq can't pack. Quantize with --skip '*experts*'."
            )
        out, bias = args[1].module(args[0]), args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        return out if bias is None else out + bias


def install(model: Any, matrix: LazyMatrix) -> None:
    """Makes the matrix the weight of its site's module, and of each module that is tied to that one."""
    site, weight = matrix.site, WeightView(matrix)
    if site.expert is not None:
        owner, _, leaf = site.weight.rpartition(".")
        module = model.get_submodule(owner)
        if not isinstance(stack := getattr(module, leaf), ExpertStack):
            delattr(module, leaf)
            setattr(module, leaf, ExpertStack(nn.Identity() for _ in range(len(stack))))
        model.set_submodule(site.name, QuantLinear(weight, None))
        return
    for name in (site.name, *site.tied):
        module = model.get_submodule(name)
        if type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear":
            model.set_submodule(name, QuantLinear(weight, module.bias))
        else:
            del module.weight
            module.weight = weight


def forbid_saving(model: Any) -> None:
    for module in model.modules():
        if any(isinstance(getattr(part, "weight", None), WeightView) for part in module.modules()):
            module.register_state_dict_pre_hook(refuse_to_save)
            if isinstance(module, PreTrainedModel):
                module.save_pretrained = module.push_to_hub = refuse_to_save


def linear(x: torch.Tensor, matrix: LazyMatrix, bias: torch.Tensor | None) -> torch.Tensor:
    out = matrix.multiply(x.reshape(-1, x.shape[-1]).float(), None if bias is None else bias.float())
    return out.view(*x.shape[:-1], matrix.site.n).to(x.dtype)
