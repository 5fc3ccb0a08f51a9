"""Loads a checkpoint's weights into the native decoder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.families import specs
from woqtool.families.specs import FloatSpec, LinearSpec, NormSpec
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.grid import Floats, Rows
from woqtool.quant.weight import QuantizedWeight, stack
from woqtool.runtime.matrix import Matrix
from woqtool.runtime.options import Runtime
from woqtool.runtime.records import record
from woqtool.storage.checkpoint.reader import Checkpoint

# Reading and hashing are serial, so several layers load at once. Each loader holds a copy of one weight.
MOST_LOADERS = 4
UNIT_EPSILON = 1e-6  # the epsilon of the L2 norm that a delta net applies to its queries and keys

Part = tuple[QuantizedWeight | NDArray[Any], Floats | None]  # a weight, packed or as floats, and its bias


@dataclass
class Loader:
    """Builds the model for the CPU. Another back end overrides `_linear` and `_make_norm`."""

    _library: Any  # the compiled module whose structs are filled in
    _checkpoint: Checkpoint
    _config: specs.DecoderConfig
    _runtime: Runtime
    _advance: Callable[[float], None]

    def __post_init__(self) -> None:
        self._team = _native.ThreadTeam(-(-self._runtime.threads // MOST_LOADERS))
        self._ropes = self._config.ropes

    def model(self) -> Any:
        config = self._config
        with ThreadPoolExecutor(min(self._runtime.threads, MOST_LOADERS)) as loaders:
            table = loaders.submit(self._outer, config.embedding)
            head = loaders.submit(self._outer, config.head) if config.head else table
            layers = list(loaders.map(self._layer, config.layers))
        project_in, project_out = map(self._load, config.projections or (None, None))
        return self._struct(
            "Model",
            config,
            activation=self._library.Activation[config.activation.name],
            ropes=[self._struct("Rope", rope) for rope in self._ropes],
            embedding=table.result(),
            project_in=project_in,
            project_out=project_out,
            positions=self._outer(config.positions),
            layers=layers,
            head=head.result(),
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
        isa, team = self._runtime.isa, self._team

        def convert(weight: QuantizedWeight | NDArray[Any]) -> tuple[Any, Any]:
            if isinstance(weight, QuantizedWeight):
                return Matrix(weight, isa, compute, team).packed, None
            return None, _native.DenseMatrix(contiguous(weight).view(np.uint8), FLOAT_NAMES[weight.dtype], team)

        return _native.Linear([(*convert(weight), bias) for weight, bias in self._parts(linears)], isa, compute)

    def _make_norm(self, weight: Floats, bias: Floats, epsilon: float, centred: bool) -> Any:
        return _native.Norm(weight, bias, epsilon, centred)

    def _outer(self, spec: LinearSpec | None) -> Any:
        """Loads the head, an embedding table or a router."""
        return spec and self._linear([spec], self._runtime.head_compute)

    def _parts(self, linears: Sequence[LinearSpec], panel: int = 1) -> Iterator[Part]:
        """Yields the weights and biases. Adjacent linears on the same grid are fused, so that their input is rounded
        once, unless their rows would be padded to a multiple of `panel`."""
        layers = self._checkpoint.layers

        def kind(spec: LinearSpec) -> object:
            return layers[spec.name].grid if spec.name in layers and layers[spec.name].n % panel == 0 else object()

        for _, neighbours in itertools.groupby(linears, kind):
            fused = list(neighbours)
            bias = np.concatenate([self._bias(spec) for spec in fused]) if fused[0].has_bias else None
            if fused[0].name in layers:
                yield stack([self._checkpoint.weight(spec.name).rows(_rows(spec)) for spec in fused]), bias
                self._advance(sum(layers[spec.name].nbytes * spec.outputs / spec.n for spec in fused))
            else:
                values = self._checkpoint.read(f"{fused[0].name}.weight")
                values = values if values.dtype in FLOAT_NAMES else to_float32(values)
                yield (values.T if fused[0].transposed else values)[_rows(fused[0])], bias
                self._advance(values.nbytes)

    def _bias(self, spec: LinearSpec) -> Floats:
        values = self._read(spec.bias)
        return (values if spec.expert is None else values[spec.expert])[_rows(spec)]

    def _norm(self, spec: NormSpec) -> Any:
        weight = self._read(f"{spec.name}.{spec.leaf}") * spec.gain if spec.name else np.zeros(spec.width, np.float32)
        bias = self._read(f"{spec.name}.bias") if spec.name and spec.centred else np.zeros_like(weight)
        return self._make_norm(weight + spec.offset if spec.offset else weight, bias, spec.epsilon, spec.centred)

    def _floats(self, spec: FloatSpec) -> Floats:
        if (values := self._read(spec.name)).shape != spec.shape:
            raise ValueError(f"{spec.name} has the wrong shape")
        return values

    def _read(self, name: str) -> Floats:
        return to_float32(self._checkpoint.read(name))


def _rows(spec: LinearSpec) -> Rows:
    if spec.alternate is None:
        return slice(None)
    run, half = spec.alternate
    return np.arange(spec.n).reshape(-1, 2, run)[:, half].ravel()
