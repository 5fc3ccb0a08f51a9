"""Builds the native decoder's model from a file's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.engines.native.weights import Weights
from woqtool.families import specs
from woqtool.families.specs import FloatSpec, LinearSpec, NormSpec
from woqtool.quant.grid import Floats
from woqtool.runtime.options import Runtime
from woqtool.runtime.panels import Panels
from woqtool.runtime.records import record

UNIT_EPSILON = 1e-6  # the epsilon of the L2 norm that a delta net applies to its queries and keys


@dataclass
class Loader:
    """Builds the model for the CPU. Another back end overrides `_linear` and `_make_norm`."""

    _library: Any  # the compiled module whose structs are filled in
    _weights: Weights
    _runtime: Runtime
    _panels: Mapping[tuple[LinearSpec, ...], list[Panels]]  # the CPU's matrices, by their group of linears

    def __post_init__(self) -> None:
        self._config = self._weights.config
        self._ropes = self._config.ropes
        self._stacked_biases: dict[str, Floats] = {}  # Every expert of a layer needs a row of the same tensor.

    def model(self) -> Any:
        config = self._config
        table = self._outer(config.embedding)
        project_in, project_out = map(self._load, config.projections or (None, None))
        return self._struct(
            "Model",
            config,
            activation=self._library.Activation[config.activation.name],
            ropes=[self._struct("Rope", rope) for rope in self._ropes],
            embedding=table,
            project_in=project_in,
            project_out=project_out,
            positions=self._outer(config.positions),
            layers=list(map(self._layer, config.layers)),
            head=self._outer(config.head) if config.head else table,
        )

    def _struct(self, kind: str, spec: object, **given: Any) -> Any:
        """Returns the struct named `kind`. Each field that isn't `given` is loaded from the spec's of the same name."""
        names = [name for name in vars(getattr(self._library, kind)) if not name.startswith("_") and name not in given]
        return record(self._library, kind, **given, **{name: self._load(getattr(spec, name)) for name in names})

    def _load(self, spec: Any) -> Any:
        """Returns the decoder's form of a spec. A number, or None, stands for itself."""
        match spec:
            case LinearSpec():
                return self._linear([spec], self._runtime.compute)
            case NormSpec():
                return self._norm(spec)
            case FloatSpec():
                return self._floats(spec).tolist()
            case specs.AttentionSpec():
                return self._attention(spec)
            case specs.DeltaNetSpec():
                return self._delta_net(spec)
            case specs.ConvolutionSpec():
                return self._struct("GatedConvolution", spec, convolution=self._convolution(spec.kernel, spec.bias))
            case specs.MlpSpec():
                return self._struct("Mlp", spec)
            case specs.ExpertsSpec():
                routers = {"router": self._outer(spec.router), "shared_gate": self._outer(spec.shared_gate)}
                return self._struct("Experts", spec, mlps=[*map(self._load, spec.mlps)], **routers)
            case specs.OwnEmbeddingSpec():
                return self._struct("OwnEmbedding", spec)
            case specs.LayerEmbeddingsSpec():
                gains = {"table_gain": spec.norm.width**0.5, "projection_gain": self._config.width**-0.5}
                return self._struct("LayerEmbeddings", spec, table=self._outer(spec.table), **gains)
            case (LinearSpec(), *_):  # This comes last, since some of the specs above are such tuples too.
                return self._linear(spec, self._runtime.compute)
        return spec

    def _layer(self, spec: specs.LayerSpec) -> Any:
        mixer_in, mixer_out = self._load(spec.mixer.inputs), self._load(spec.mixer.out)
        gain = spec.output_gain and self._floats(spec.output_gain).item()
        return self._struct("Layer", spec, mixer_in=mixer_in, mixer_out=mixer_out, output_gain=gain)

    def _attention(self, spec: specs.AttentionSpec) -> Any:
        temperature = spec.rope and spec.rope.temperature
        return self._struct(
            "Attention",
            spec,
            heads=self._struct("Heads", spec, queries=spec.heads, keys=spec.kv_heads, size=spec.head_size),
            rope=spec.rope and self._ropes.index(spec.rope),
            temperature=temperature,
            temperature_period=spec.rope.original if spec.rope and temperature else None,
        )

    def _delta_net(self, spec: specs.DeltaNetSpec) -> Any:
        size = spec.key_size
        return self._struct(
            "DeltaNet",
            spec,
            convolution=self._convolution(spec.kernel, None),
            query_norm=self._norm(NormSpec(None, size, UNIT_EPSILON / size, offset=1 / size)),
            key_norm=self._norm(NormSpec(None, size, UNIT_EPSILON / size, offset=size**-0.5)),
            output_norm=self._norm(spec.norm),
            decay_rates=np.exp(self._floats(spec.log_rates), dtype=np.float64).tolist(),
        )

    def _convolution(self, kernel: FloatSpec, bias: FloatSpec | None) -> Any:
        channels, _, taps = kernel.shape
        weights = self._floats(kernel).T.ravel().tolist()
        return record(self._library, "Convolution", taps=taps, weights=weights, bias=self._load(bias) or [0] * channels)

    def _linear(self, linears: Sequence[LinearSpec], compute: str) -> Any:
        matrices = self._panels[tuple(linears)]
        biases = self._biases(linears, [matrix.shape[0] for matrix in matrices])
        parts = [
            (matrix, None, bias) if isinstance(matrix, _native.PackedMatrix) else (None, matrix, bias)
            for matrix, bias in zip(matrices, biases, strict=True)
        ]
        return _native.Linear(parts, self._runtime.isa, compute)

    def _make_norm(self, weight: Floats, bias: Floats, epsilon: float, centred: bool) -> Any:
        return _native.Norm(weight, bias, epsilon, centred)

    def _outer(self, spec: LinearSpec | None) -> Any:
        """Loads the head, an embedding table or a router."""
        return spec and self._linear([spec], self._runtime.head_compute)

    def _biases(self, linears: Sequence[LinearSpec], outputs: Sequence[int]) -> list[Floats | None]:
        """Returns the linears' biases, split among matrices that have these numbers of outputs."""
        if not linears[0].has_bias:
            return [None] * len(outputs)
        return [*np.split(np.concatenate(list(map(self._bias, linears))), np.cumsum(outputs[:-1], dtype=int))]

    def _bias(self, spec: LinearSpec) -> Floats:
        if spec.expert is None:
            return self._read(spec.bias)[spec.rows]
        if spec.bias not in self._stacked_biases:
            self._stacked_biases[spec.bias] = self._read(spec.bias)
        return self._stacked_biases[spec.bias][spec.expert][spec.rows]

    def _norm(self, spec: NormSpec) -> Any:
        weight = self._read(f"{spec.name}.{spec.leaf}") * spec.gain if spec.name else np.zeros(spec.width, np.float32)
        bias = self._read(f"{spec.name}.bias") if spec.name and spec.centred else np.zeros_like(weight)
        weight = weight + spec.offset if spec.offset else weight
        return self._make_norm(weight.astype(np.float32), bias.astype(np.float32), spec.epsilon, spec.centred)

    def _floats(self, spec: FloatSpec) -> NDArray[Any]:
        if (values := self._read(spec.name)).shape != spec.shape:
            raise ValueError(f"{spec.name} has the wrong shape")
        return values

    def _read(self, name: str) -> NDArray[Any]:
        return self._weights.read(name)
