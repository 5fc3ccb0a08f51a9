"""Loads a checkpoint's weights into the native decoder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.families.specs import (
    AttentionSpec,
    ConvolutionSpec,
    DecoderConfig,
    DeltaNetSpec,
    ExpertsSpec,
    FloatSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    NormSpec,
)
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.weight import QuantizedWeight, stack
from woqtool.runtime.matrix import Matrix
from woqtool.runtime.options import Runtime
from woqtool.runtime.records import record
from woqtool.storage.checkpoint.reader import Checkpoint

# Reading and hashing are serial, so several layers load at once. Each loader holds a copy of one weight.
MOST_LOADERS = 4
UNIT_EPSILON = 1e-6  # the epsilon of the L2 norm that a delta net applies to its queries and keys

Part = tuple[QuantizedWeight | NDArray[Any], NDArray[np.float32] | None]  # a weight, packed or as floats, and its bias


class Loader:
    """Builds the model for the CPU. Another back end overrides `_backend`, `_make_linear` and `_make_norm`."""

    def __init__(
        self, checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime, advance: Callable[[float], None]
    ) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._runtime = runtime
        self._team = _native.ThreadTeam(-(-runtime.threads // MOST_LOADERS))
        self._advance = advance
        self._ropes = config.ropes

    def model(self) -> Any:
        config = self._config
        with ThreadPoolExecutor(min(self._runtime.threads, MOST_LOADERS)) as loaders:
            table = loaders.submit(self._linear, [config.embedding], outer=True)
            own_head = config.head and loaders.submit(self._linear, [config.head], outer=True)
            layers = list(loaders.map(self._layer, config.layers))
        embedding = table.result()
        project_in, project_out = [self._linear([spec]) for spec in config.projections] or (None, None)
        return self._record(
            "Model",
            width=config.width,
            norm_first=config.norm_first,
            activation=self._backend().Activation[config.activation.name],
            ropes=[
                self._record("Rope", frequencies=x.frequencies, long_frequencies=x.long_frequencies, gain=x.gain)
                for x in self._ropes
            ],
            embedding=embedding,
            project_in=project_in,
            project_out=project_out,
            positions=config.positions and self._linear([config.positions], outer=True),
            position_offset=config.position_offset,
            layer_embeddings=self._layer_embeddings(),
            layers=layers,
            final_norm=self._norm(config.final_norm),
            head=own_head.result() if own_head else embedding,
            embedding_gain=config.embedding_gain,
            branch_gain=config.branch_gain,
            logit_gain=config.logit_gain,
            logit_cap=config.logit_cap,
        )

    def _record(self, kind: str, **fields: Any) -> Any:
        return record(self._backend(), kind, **fields)

    def _layer_embeddings(self) -> Any:
        spec = self._config.layer_embeddings
        return spec and self._record(
            "LayerEmbeddings",
            table=self._linear([spec.table], outer=True),
            projection=self._linear([spec.projection]),
            norm=self._norm(spec.norm),
            table_gain=spec.norm.width**0.5,
            projection_gain=self._config.width**-0.5,
        )

    def _layer(self, layer: LayerSpec) -> Any:
        own = layer.own_embedding
        return self._record(
            "Layer",
            mixer_norm=self._norm(layer.mixer_norm),
            mixer_in=self._linear(layer.mixer.inputs),
            mixer=self._mixer(layer.mixer),
            mixer_out=self._linear([layer.mixer.out]),
            after_mixer_norm=self._norm(layer.after_mixer_norm),
            mlp_norm=self._norm(layer.mlp_norm),
            mlp=layer.mlp and self._mlp(layer.mlp),
            experts=layer.experts and self._experts(layer.experts),
            after_mlp_norm=self._norm(layer.after_mlp_norm),
            own_embedding=own
            and self._record(
                "OwnEmbedding", gate=self._linear([own.gate]), out=self._linear([own.out]), norm=self._norm(own.norm)
            ),
            output_gain=layer.output_gain and self._floats(layer.output_gain).item(),
        )

    def _mixer(self, spec: AttentionSpec | DeltaNetSpec | ConvolutionSpec) -> Any:
        if isinstance(spec, ConvolutionSpec):
            return self._record("GatedConvolution", convolution=self._convolution(spec.kernel, spec.bias))
        return self._attention(spec) if isinstance(spec, AttentionSpec) else self._delta_net(spec)

    def _attention(self, spec: AttentionSpec) -> Any:
        temperature = spec.rope and spec.rope.temperature
        return self._record(
            "Attention",
            heads=self._record("Heads", queries=spec.heads, keys=spec.kv_heads, size=spec.head_size),
            query_norm=self._norm(spec.query_norm),
            key_norm=self._norm(spec.key_norm),
            value_norm=self._norm(spec.value_norm),
            rope=spec.rope and self._ropes.index(spec.rope),
            score_scale=spec.score_scale,
            window=spec.window,
            shared_layer=spec.shared_layer,
            gated=spec.gated,
            sinks=spec.sinks and self._floats(spec.sinks).tolist(),
            temperature=temperature,
            temperature_period=spec.rope.original if spec.rope and temperature else None,
        )

    def _delta_net(self, spec: DeltaNetSpec) -> Any:
        size = spec.key_size
        return self._record(
            "DeltaNet",
            key_heads=spec.key_heads,
            key_size=size,
            value_heads=spec.value_heads,
            value_size=spec.value_size,
            convolution=self._convolution(spec.kernel, None),
            query_norm=self._norm(NormSpec(None, size, UNIT_EPSILON / size, offset=1 / size)),
            key_norm=self._norm(NormSpec(None, size, UNIT_EPSILON / size, offset=size**-0.5)),
            output_norm=self._norm(spec.norm),
            decay_rates=np.exp(self._floats(spec.log_rates), dtype=np.float64).tolist(),
            step_biases=self._floats(spec.step_biases).tolist(),
        )

    def _convolution(self, kernel: FloatSpec, bias: FloatSpec | None) -> Any:
        channels, _, taps = kernel.shape
        offsets = self._floats(bias) if bias else np.zeros(channels)
        return self._record(
            "Convolution", taps=taps, weights=self._floats(kernel).T.ravel().tolist(), bias=offsets.tolist()
        )

    def _mlp(self, spec: MlpSpec) -> Any:
        return self._record("Mlp", up=self._linear(spec.up), down=self._linear([spec.down]))

    def _experts(self, spec: ExpertsSpec) -> Any:
        return self._record(
            "Experts",
            router=self._linear([spec.router], outer=True),
            mlps=list(map(self._mlp, spec.mlps)),
            chosen=spec.chosen,
            renormalized=spec.renormalized,
            shared_gate=spec.shared_gate and self._linear([spec.shared_gate], outer=True),
            gains=spec.gains and self._floats(spec.gains).tolist(),
            router_norm=self._norm(spec.router_norm),
            input_norm=self._norm(spec.input_norm),
            output_norm=self._norm(spec.output_norm),
            mlp_output_norm=self._norm(spec.mlp_output_norm),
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
        """Loads the specs as one linear. `outer` marks the head, tables and routers, which use `head_compute`."""
        compute = self._runtime.head_compute if outer else self._runtime.compute
        return self._make_linear(self._parts(specs), compute)

    def _parts(self, specs: Sequence[LinearSpec]) -> Iterator[Part]:
        """Yields the weights and biases. Neighbours on the same grid are fused, so that their input is rounded once."""
        layers = self._checkpoint.layers
        kinds = [layers[x.name].grid if x.name in layers and self._fusible(x.name) else i for i, x in enumerate(specs)]
        for _, neighbours in itertools.groupby(range(len(specs)), kinds.__getitem__):
            fused = [specs[place] for place in neighbours]
            bias = np.concatenate([self._bias(spec) for spec in fused]) if fused[0].has_bias else None
            if fused[0].name in layers:
                yield stack([self._checkpoint.weight(spec.name).rows(_rows(spec)) for spec in fused]), bias
                self._advance(sum(layers[spec.name].nbytes * spec.outputs / spec.n for spec in fused))
            else:
                values = self._checkpoint.read(f"{fused[0].name}.weight")
                values = values if values.dtype in FLOAT_NAMES else to_float32(values)
                yield (values.T if fused[0].transposed else values)[_rows(fused[0])], bias
                self._advance(values.nbytes)

    def _bias(self, spec: LinearSpec) -> NDArray[np.float32]:
        values = self._read(spec.bias)
        return (values if spec.expert is None else values[spec.expert])[_rows(spec)]

    def _norm(self, spec: NormSpec | None) -> Any:
        if spec is None:
            return None
        weight = self._read(f"{spec.name}.{spec.leaf}") * spec.gain if spec.name else np.zeros(spec.width, np.float32)
        bias = self._read(f"{spec.name}.bias") if spec.name and spec.centred else np.zeros_like(weight)
        return self._make_norm(weight + spec.offset if spec.offset else weight, bias, spec.epsilon, spec.centred)

    def _floats(self, spec: FloatSpec) -> NDArray[np.float32]:
        if (values := self._read(spec.name)).shape != spec.shape:
            raise ValueError(f"{spec.name} has the wrong shape")
        return values

    def _read(self, name: str) -> NDArray[np.float32]:
        return to_float32(self._checkpoint.read(name))


def _rows(spec: LinearSpec) -> slice | NDArray[np.intp]:
    if spec.alternate is None:
        return slice(None)
    run, half = spec.alternate
    return np.arange(spec.n).reshape(-1, 2, run)[:, half].ravel()
