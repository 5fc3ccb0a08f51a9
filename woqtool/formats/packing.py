"""What GPTQ, AWQ and compressed-tensors share: the writers' protocol, lossless regrouping, and import checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.formats.fit import FUSED_EXPERT_TYPES, Fit
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.packing import pack, unpack
from woqtool.quant.scheme import BITS, GROUP_UNIT, Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint.contents import Contents, is_expert
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.safetensors import TensorSpec

Arrays = dict[str, NDArray[Any]]  # a module's tensors, by the last part of their names


class Packing(Protocol):
    """The writer of a packed format."""

    packed: Sequence[PackedLayer]  # the layers that the format packs; the others become floats

    def specs(self, layer: PackedLayer) -> dict[str, TensorSpec]: ...
    def encode(self, weight: QuantizedWeight) -> Arrays: ...
    def config(self, layers: Sequence[PackedLayer], unpacked: Sequence[str]) -> dict[str, Any]:
        """Returns the config's `quantization_config`. `unpacked` names the linears that are floats."""


def plain_fit(contents: Contents, packing: Packing) -> Fit:
    """Returns a Fit with the export's size, and with the refusals that every packed format shares."""
    packed = sum(spec.nbytes for layer in packing.packed for spec in packing.specs(layer).values())
    fit = Fit(packed + contents.float_bytes(packing.packed))
    if not packing.packed:
        fit.problems.append("No linear is quantized. Use --format dense.")
    if contents.model_type in FUSED_EXPERT_TYPES:
        experts = [layer for layer in contents.layers if is_expert(layer)]
        fit.refuse(experts, "It can't pack experts that are stored as one tensor", "Use --format dense.")
    return fit


def common_group(layers: Sequence[PackedLayer]) -> int | None:
    """Returns the largest size that divides every layer's groups, or None if all layers are per-channel."""
    if all(layer.grid.group_size >= layer.k for layer in layers):
        return None
    return math.gcd(*(math.gcd(layer.grid.group_size, layer.k) for layer in layers))


def note_regrouping(fit: Fit, layers: Sequence[PackedLayer], size: int | None) -> None:
    if size and any(layer.grid.group_size != size for layer in layers):
        fit.notes.append(f"Scales are repeated, for groups of {size} throughout.")


def regrouped(weight: QuantizedWeight, size: int | None) -> QuantizedWeight:
    """Returns the same values in groups of `size`, which must divide the weight's groups, by repeating scales."""
    old = np.arange(0, weight.k, size or weight.k) // weight.grid.group_size
    zeros = None if weight.zeros is None else weight.zeros[:, old]
    scales = weight.scales.view(f"u{weight.scales.itemsize}")[:, old].copy().view(weight.scales.dtype)
    return replace(weight, grid=replace(weight.grid, group_size=size or weight.k), scales=scales, zeros=zeros)


def fp16_scales(weight: QuantizedWeight) -> NDArray[np.float16]:
    with np.errstate(over="ignore"):
        return to_float32(weight.scales).astype(np.float16)


@dataclass(frozen=True)
class Incoming:
    """One packed module of a foreign checkpoint."""

    name: str
    n: int
    k: int
    specs: Mapping[str, TensorSpec]
    read: Callable[[str], NDArray[Any]]

    def error(self, what: str) -> InputError:
        return InputError(f"{self.name} can't be imported: {what}. Quantize the float model with `woq quantize`.")

    def words(self, suffix: str, shape: tuple[int, int]) -> NDArray[np.int32]:
        if self.specs.get(suffix) != TensorSpec(np.dtype(np.int32), shape):
            raise self.error(f"its {suffix} is {self.specs.get(suffix, 'missing')}, and not I32 {list(shape)}")
        return self.read(suffix)

    def floats(self, suffix: str) -> NDArray[Any]:
        spec = self.specs.get(suffix)
        if spec is None or spec.dtype not in FLOAT_NAMES or not 1 <= len(spec.shape) <= 2:
            raise self.error(f"its {suffix} is {spec or 'missing'}, and not a table of floats")
        if not np.isfinite(to_float32(values := self.read(suffix))).all():
            raise self.error(f"its {suffix} holds NaN or infinity")
        return values

    def require_width(self, bits: object) -> int:
        if type(bits) is not int or bits not in BITS:
            raise self.error(f"woq has no width of {bits} bits")
        return bits

    def weight(
        self,
        bits: int,
        packed: NDArray[np.int32],
        scales: NDArray[Any],
        zeros: NDArray[np.uint8] | None,
        declared_group: object,
        g_idx: NDArray[Any] | None = None,
    ) -> QuantizedWeight:
        """Returns the validated weight of arrays that are each [n, ...]. `g_idx` gives each input's group."""
        k, groups = self.k, scales.shape[1]
        fits = type(declared_group) is int and declared_group > 0 and -(-k // declared_group) == groups
        size = int(str(declared_group)) if fits and groups > 1 else k // max(groups, 1)
        if len(scales) != self.n or size == 0 or -(-k // size) != groups:
            raise self.error(f"its scales are {list(scales.shape)}, which fits no groups of a {self.n}x{k} weight")
        if size != k and not fits and size & (size - 1):
            raise self.error(f"its config doesn't give the size of its {groups} groups")
        if size % GROUP_UNIT and size != k:
            raise self.error(f"its groups of {size} are no multiple of {GROUP_UNIT}")
        order = None
        if g_idx is not None and not np.array_equal(g_idx, np.arange(k) // size):
            order = np.argsort(g_idx.reshape(-1), kind="stable").astype(np.int32)
            if g_idx.shape != (k,) or not np.array_equal(g_idx[order], np.arange(k) // size):
                raise self.error(f"its g_idx doesn't make groups of {size}")
            packed = pack(unpack(packed, bits, k)[:, order], bits)
        symmetric = zeros is None or bool((zeros == 2 ** (bits - 1)).all())
        scheme = Scheme(bits, size, symmetric, FLOAT_NAMES[scales.dtype])
        return QuantizedWeight(scheme, k, packed, scales, None if symmetric else zeros, order)
