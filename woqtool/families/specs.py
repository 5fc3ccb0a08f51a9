"""The parts of the native decoder, each naming a checkpoint's tensors. kernels/decoder/model.h explains the fields."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from woqtool import _native
from woqtool.families.rope import Table
from woqtool.quant.grid import Rows

T = TypeVar("T")


class LinearSpec(NamedTuple):
    """A linear layer, or an embedding table."""

    name: str  # the module's name
    n: int
    k: int
    has_bias: bool = False
    transposed: bool = False  # the weight is stored [k, n], unless it is quantized
    expert: int | None = None  # the index in a stack of experts, whose biases are the rows of one tensor
    # (length, parity): the rows come in runs of this length, and only the even (0) or the odd (1) runs are used.
    alternate: tuple[int, int] | None = None

    @property
    def outputs(self) -> int:
        return self.n // 2 if self.alternate else self.n

    @property
    def rows(self) -> Rows:
        """The rows of the weight that are used."""
        if self.alternate is None:
            return slice(None)
        run, half = self.alternate
        return np.arange(self.n).reshape(-1, 2, run)[:, half].ravel()

    @property
    def bias(self) -> str:
        return f"{self.name}.bias" if self.expert is None else f"{self.name.rpartition('.')[0]}_bias"


class FloatSpec(NamedTuple):
    """A tensor that is never quantized."""

    name: str
    shape: tuple[int, ...]


class NormSpec(NamedTuple):
    name: str | None  # None for a norm without a weight
    width: int
    epsilon: float
    centred: bool = False  # LayerNorm instead of RMSNorm
    offset: float = 0  # the norm multiplies by offset + gain * weight, or by the offset alone if it has no weight
    gain: float = 1
    leaf: str = "weight"  # the name of the weight within the module


class AttentionSpec(NamedTuple):
    inputs: tuple[LinearSpec, ...]
    out: LinearSpec
    heads: int
    kv_heads: int
    head_size: int
    query_norm: NormSpec | None
    key_norm: NormSpec | None
    value_norm: NormSpec | None
    rope: Table | None
    window: int  # 0 for full attention
    score_scale: float
    shared_layer: int | None
    gated: bool
    sinks: FloatSpec | None


class DeltaNetSpec(NamedTuple):
    inputs: tuple[LinearSpec, ...]
    out: LinearSpec
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    kernel: FloatSpec
    norm: NormSpec
    log_rates: FloatSpec
    step_biases: FloatSpec
    tiled_heads: bool = False  # whether value head h uses key head h % key_heads, as in a GGUF


class ConvolutionSpec(NamedTuple):
    inputs: tuple[LinearSpec, ...]
    out: LinearSpec
    kernel: FloatSpec
    bias: FloatSpec | None


class MlpSpec(NamedTuple):
    up: tuple[LinearSpec, ...]
    down: LinearSpec


class ExpertsSpec(NamedTuple):
    router: LinearSpec
    mlps: tuple[MlpSpec, ...]
    biases: tuple[FloatSpec, ...]
    chosen: int
    renormalized: bool
    shared_gate: LinearSpec | None
    gains: FloatSpec | None = None
    # These norms exist only where the experts are a branch apart from the layer's MLP.
    router_norm: NormSpec | None = None
    input_norm: NormSpec | None = None
    output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None


class OwnEmbeddingSpec(NamedTuple):
    gate: LinearSpec
    out: LinearSpec
    norm: NormSpec


class LayerSpec(NamedTuple):
    name: str
    mixer_norm: NormSpec | None
    mixer: AttentionSpec | DeltaNetSpec | ConvolutionSpec
    after_mixer_norm: NormSpec | None
    mlp_norm: NormSpec | None
    mlp: MlpSpec | None
    experts: ExpertsSpec | None
    after_mlp_norm: NormSpec | None
    own_embedding: OwnEmbeddingSpec | None
    output_gain: FloatSpec | None


class LayerEmbeddingsSpec(NamedTuple):
    table: LinearSpec
    projection: LinearSpec
    norm: NormSpec


class DecoderConfig(NamedTuple):
    root: str  # the module that holds the whole language model but its head
    width: int  # the width of the residual stream
    context: int
    norm_first: bool  # norms come before each branch, or else after its sum with the residual stream
    activation: _native.Activation
    embedding: LinearSpec
    positions: LinearSpec | None  # the table of learned positions
    position_offset: int
    projections: tuple[LinearSpec, ...]  # (in, out) if the residual stream is wider than the embedding, else empty
    layer_embeddings: LayerEmbeddingsSpec | None
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    head: LinearSpec | None  # None if the head is tied to the embedding
    embedding_gain: float
    branch_gain: float
    logit_gain: float
    logit_cap: float

    def parts(self, kind: type[T]) -> Iterator[T]:
        """Yields every spec of the given class, at any depth."""
        return _within(self, kind)

    @property
    def ropes(self) -> list[Table]:
        return list(dict.fromkeys(self.parts(Table)))

    def groups(self) -> list[tuple[LinearSpec, ...]]:
        """Returns every linear, in groups that share an input and are multiplied as one."""
        fused = [*(layer.mixer.inputs for layer in self.layers), *(mlp.up for mlp in self.parts(MlpSpec))]
        taken = {spec for group in fused for spec in group}
        return [*((spec,) for spec in self.parts(LinearSpec) if spec not in taken), *fused]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each tensor's unquantized shape, by name."""
        shapes = {tensor.name: tensor.shape for tensor in self.parts(FloatSpec)}
        for linear in self.parts(LinearSpec):
            shapes[f"{linear.name}.weight"] = (linear.k, linear.n) if linear.transposed else (linear.n, linear.k)
            shapes |= {linear.bias: (linear.n,)} if linear.has_bias and linear.expert is None else {}
        for norm in (norm for norm in self.parts(NormSpec) if norm.name):
            shapes[f"{norm.name}.{norm.leaf}"] = (norm.width,)
            if norm.centred:
                shapes[f"{norm.name}.bias"] = (norm.width,)
        return shapes

    def beyond_plain_attention(self) -> str | None:
        """Returns the first of the model's features that only the CPU's decoder has, or None."""
        attention = list(self.parts(AttentionSpec))
        features = {
            "mixtures of experts": any(self.parts(ExpertsSpec)),
            "gated delta-net layers": any(self.parts(DeltaNetSpec)),
            "gated convolutions": any(self.parts(ConvolutionSpec)),
            "embeddings for each layer": self.layer_embeddings,
            "normalized values": any(layer.value_norm for layer in attention),
            "gated attention": any(layer.gated for layer in attention),
        }
        return next((name for name, is_there in features.items() if is_there), None)


def _within(part: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(part, kind):
        yield part
    elif isinstance(part, tuple) and not isinstance(part, LinearSpec | Table):
        for inner in part:
            yield from _within(inner, kind)
