"""Loads a checkpoint's weights into the native decoder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.blueprint import HEAD, Blueprint
from woqtool.engine.matrix import Matrix
from woqtool.engine.runtime import Runtime
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.weight import QuantizedWeight, stack

# Reading and hashing are serial, so several layers load at once. Each holds a copy of one weight while it does.
MOST_LOADERS = 4

Part = tuple[QuantizedWeight | NDArray[Any], NDArray[np.float32] | None]  # a weight, packed or as floats, and its bias


class Assembly:
    """For the CPU. Another back end has its own `_backend`, `_make_linear` and `_make_norm`."""

    def __init__(
        self, checkpoint: Checkpoint, blueprint: Blueprint, runtime: Runtime, advance: Callable[[float], None]
    ) -> None:
        self._checkpoint = checkpoint
        self._blueprint = blueprint
        self._runtime = runtime
        self._executor = _native.Executor(-(-runtime.threads // MOST_LOADERS))
        self._advance = advance

    def model(self) -> Any:
        plan, family, backend = self._blueprint, self._blueprint.family, self._backend()
        embedding = self._linear([plan.outer(family.embedding)], outer=True)
        with ThreadPoolExecutor(min(self._runtime.threads, MOST_LOADERS)) as loaders:
            own_head = None if plan.tied else loaders.submit(self._linear, [HEAD], outer=True)
            layers = list(loaders.map(self._layer, range(len(plan.windows))))
        projected = family.projections and embedding.inputs != plan.width
        project_in, project_out = (
            (self._linear([plan.outer(name)]) for name in family.projections or ()) if projected else (None, None)
        )
        return backend.Model(
            shape=backend.Shape(plan.width, plan.heads, plan.kv_heads, plan.head_size, plan.mlp_width),
            norm_first=plan.norm_first,
            activation=backend.Activation[plan.activation.name],
            gated=len(family.up) == 2,
            rope_frequencies=plan.rope_frequencies,
            rope_gain=plan.rope_gain,
            embedding=embedding,
            project_in=project_in,
            project_out=project_out,
            positions=self._linear([plan.outer(family.positions)], outer=True) if family.positions else None,
            position_offset=family.position_offset,
            layers=layers,
            final_norm=self._norm(plan.outer(family.final_norm)) if plan.final_norm else None,
            head=own_head.result() if own_head else embedding,
        )

    def _layer(self, index: int) -> Any:
        plan, family = self._blueprint, self._blueprint.family

        def linear(*modules: str) -> Any:
            return self._linear([plan.inner(index, module) for module in modules])

        query_norm, key_norm = [self._norm(plan.inner(index, name)) for name in family.head_norms or ()] or (None, None)
        return self._backend().Layer(
            attention_norm=self._norm(plan.inner(index, family.attention_norm)),
            qkv=linear(*family.qkv),
            query_norm=query_norm,
            key_norm=key_norm,
            score_scale=plan.score_scales[index],
            window=plan.windows[index],
            attention_out=linear(family.attention_out),
            mlp_norm=self._norm(plan.inner(index, family.mlp_norm)),
            up=linear(*family.up),
            down=linear(family.down),
        )

    def _backend(self) -> Any:
        return _native

    def _make_linear(self, parts: Iterator[Part], compute: str) -> Any:
        isa, executor = self._runtime.isa, self._executor

        def convert(weight: QuantizedWeight | NDArray[Any]) -> tuple[Any, Any]:
            if isinstance(weight, QuantizedWeight):
                return Matrix(weight, isa, compute, executor).packed, None
            return None, _native.DenseMatrix(contiguous(weight).view(np.uint8), FLOAT_NAMES[weight.dtype], executor)

        return _native.Linear([(*convert(weight), bias) for weight, bias in parts], isa, compute)

    def _make_norm(self, weight: NDArray[np.float32], bias: NDArray[np.float32], epsilon: float, centred: bool) -> Any:
        return _native.Norm(weight, bias, epsilon, centred)

    def _fusible(self, name: str) -> bool:
        return True

    def _linear(self, names: Sequence[str], outer: bool = False) -> Any:
        """`outer` is for the head and tables."""
        compute = self._runtime.head_compute if outer else self._runtime.compute
        return self._make_linear(self._parts(names, self._blueprint.family.transposed and not outer), compute)

    def _parts(self, names: Sequence[str], transposed: bool) -> Iterator[Part]:
        """Neighbours of one scheme are fused, so their input is rounded once."""
        layers = self._checkpoint.layers
        kinds = {name: layers[name].scheme if name in layers and self._fusible(name) else name for name in names}
        for _, neighbours in itertools.groupby(names, kinds.get):
            fused = list(neighbours)
            biases = [bias for name in fused if (bias := self._vector(f"{name}.bias")) is not None]
            bias = np.concatenate(biases) if biases else None
            if fused[0] in layers:
                yield stack([self._checkpoint.weight(name) for name in fused]), bias
                self._advance(sum(layers[name].nbytes for name in fused))
            else:
                values = self._checkpoint.read(f"{fused[0]}.weight")
                values = values if values.dtype in FLOAT_NAMES else to_float32(values)
                yield values.T if transposed else values, bias
                self._advance(values.nbytes)

    def _norm(self, name: str) -> Any:
        weight, bias = self._vector(f"{name}.weight"), self._vector(f"{name}.bias")
        weight = np.ones(self._blueprint.width, np.float32) if weight is None else weight
        bias = np.zeros_like(weight) if bias is None else bias
        return self._make_norm(weight, bias, self._blueprint.epsilon, self._blueprint.family.centred_norm)

    def _vector(self, name: str) -> NDArray[np.float32] | None:
        used = name in self._checkpoint.floats and name not in self._checkpoint.ignored
        return to_float32(self._checkpoint.read(name)) if used else None
