"""Loads a checkpoint's weights into the native decoder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.native.config import DecoderConfig, LayerSpec, LinearSpec, NormSpec
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.weight import QuantizedWeight, stack
from woqtool.runtime.matrix import Matrix
from woqtool.runtime.options import Runtime

# Reading and hashing are serial, so several layers load at once. Each holds a copy of one weight while it does.
MOST_LOADERS = 4

Part = tuple[QuantizedWeight | NDArray[Any], NDArray[np.float32] | None]  # a weight, packed or as floats, and its bias


class Loader:
    """For the CPU. Another back end has its own `_backend`, `_make_linear` and `_make_norm`."""

    def __init__(
        self, checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime, advance: Callable[[float], None]
    ) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._runtime = runtime
        self._team = _native.ThreadTeam(-(-runtime.threads // MOST_LOADERS))
        self._advance = advance

    def model(self) -> Any:
        """The C++ decoder has one shape, activation and RoPE table for all layers, as have all of today's families."""
        config, backend, first = self._config, self._backend(), self._config.layers[0]
        mixer, feed_forward = first.mixer, first.feed_forward
        embedding = self._linear([config.embedding], outer=True)
        with ThreadPoolExecutor(min(self._runtime.threads, MOST_LOADERS)) as loaders:
            own_head = config.head and loaders.submit(self._linear, [config.head], outer=True)
            layers = list(loaders.map(self._layer, config.layers))
        project_in, project_out = [self._linear([spec]) for spec in config.projections] or (None, None)
        return backend.Model(
            shape=backend.Shape(config.width, mixer.heads, mixer.kv_heads, mixer.head_size, feed_forward.down.k),
            norm_first=first.norm_first,
            activation=backend.Activation[feed_forward.activation.name],
            gated=len(feed_forward.up) == 2,
            rope_frequencies=mixer.rope[0],
            rope_gain=mixer.rope[1],
            embedding=embedding,
            project_in=project_in,
            project_out=project_out,
            positions=config.positions and self._linear([config.positions], outer=True),
            position_offset=config.position_offset,
            layers=layers,
            final_norm=config.final_norm and self._norm(config.final_norm),
            head=own_head.result() if own_head else embedding,
        )

    def _layer(self, layer: LayerSpec) -> Any:
        mixer, feed_forward = layer.mixer, layer.feed_forward
        query_norm, key_norm = list(map(self._norm, mixer.head_norms)) or (None, None)
        return self._backend().Layer(
            attention_norm=self._norm(mixer.norm),
            qkv=self._linear(mixer.qkv),
            query_norm=query_norm,
            key_norm=key_norm,
            score_scale=mixer.score_scale,
            window=mixer.window,
            attention_out=self._linear([mixer.out]),
            mlp_norm=self._norm(feed_forward.norm),
            up=self._linear(feed_forward.up),
            down=self._linear([feed_forward.down]),
        )

    def _backend(self) -> Any:
        return _native

    def _make_linear(self, parts: Iterator[Part], compute: str) -> Any:
        isa, team = self._runtime.isa, self._team

        def convert(weight: QuantizedWeight | NDArray[Any]) -> tuple[Any, Any]:
            if isinstance(weight, QuantizedWeight):
                return Matrix(weight, isa, compute, team).packed, None
            return None, _native.DenseMatrix(contiguous(weight).view(np.uint8), FLOAT_NAMES[weight.dtype], team)

        return _native.Linear([(*convert(weight), bias) for weight, bias in parts], isa, compute)

    def _make_norm(self, weight: NDArray[np.float32], bias: NDArray[np.float32], epsilon: float, centred: bool) -> Any:
        return _native.Norm(weight, bias, epsilon, centred)

    def _fusible(self, name: str) -> bool:
        return True

    def _linear(self, specs: Sequence[LinearSpec], outer: bool = False) -> Any:
        """`outer` is for the head and tables."""
        compute = self._runtime.head_compute if outer else self._runtime.compute
        return self._make_linear(self._parts([spec.name for spec in specs], specs[0].transposed), compute)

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

    def _norm(self, spec: NormSpec) -> Any:
        weight, bias = self._vector(f"{spec.name}.weight"), self._vector(f"{spec.name}.bias")
        weight = np.ones(spec.width, np.float32) if weight is None else weight
        return self._make_norm(weight, np.zeros_like(weight) if bias is None else bias, spec.epsilon, spec.centred)

    def _vector(self, name: str) -> NDArray[np.float32] | None:
        used = name in self._checkpoint.floats and name not in self._checkpoint.ignored
        return to_float32(self._checkpoint.read(name)) if used else None
