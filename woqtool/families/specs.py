"""What the native decoder is made of, by the names of a checkpoint's tensors. See kernels/decoder/model.h."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar

from woqtool import _native
from woqtool.families.rope import Table

T = TypeVar("T")


@dataclass(frozen=True)
class LinearSpec:
    """A linear, or a table whose rows are looked up."""

    name: str  # of its module
    n: int
    k: int
    has_bias: bool = False
    transposed: bool = False  # as floats it is stored [k, n]
    expert: int | None = None  # its place in a stack, whose biases are the rows of one tensor
    alternate: tuple[int, int] | None = None  # of its runs of so many rows, only the even (0) or the odd (1) count

    @property
    def outputs(self) -> int:
        return self.n // 2 if self.alternate else self.n

    @property
    def bias(self) -> str:
        return f"{self.name}.bias" if self.expert is None else f"{self.name.rpartition('.')[0]}_bias"


@dataclass(frozen=True)
class FloatSpec:
    """One that always stays as floats."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class NormSpec:
    name: str | None  # None if it has no weight
    width: int
    epsilon: float
    centred: bool = False  # LayerNorm, and not RMSNorm
    offset: float = 0  # is added to its weight, or stands for one
    gain: float = 1  # on its weight
    leaf: str = "weight"


@dataclass(frozen=True)
class AttentionSpec:
    inputs: tuple[LinearSpec, ...]
    out: LinearSpec
    heads: int
    kv_heads: int
    head_size: int
    query_norm: NormSpec | None
    key_norm: NormSpec | None
    value_norm: NormSpec | None
    rope: Table | None
    window: int  # 0 for none
    score_scale: float
    shared_layer: int | None
    gated: bool
    sinks: FloatSpec | None


@dataclass(frozen=True)
class DeltaNetSpec:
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


@dataclass(frozen=True)
class ConvolutionSpec:
    inputs: tuple[LinearSpec, ...]
    out: LinearSpec
    kernel: FloatSpec
    bias: FloatSpec | None


@dataclass(frozen=True)
class MlpSpec:
    up: tuple[LinearSpec, ...]
    down: LinearSpec


@dataclass(frozen=True)
class ExpertsSpec:
    router: LinearSpec
    mlps: tuple[MlpSpec, ...]
    biases: tuple[FloatSpec, ...]
    chosen: int
    renormalized: bool
    shared_gate: LinearSpec | None
    gains: FloatSpec | None = None
    # If they are a branch apart from the layer's MLP.
    router_norm: NormSpec | None = None
    input_norm: NormSpec | None = None
    output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None


@dataclass(frozen=True)
class OwnEmbeddingSpec:
    gate: LinearSpec
    out: LinearSpec
    norm: NormSpec


@dataclass(frozen=True)
class LayerSpec:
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


@dataclass(frozen=True)
class LayerEmbeddingsSpec:
    table: LinearSpec
    projection: LinearSpec
    norm: NormSpec


@dataclass(frozen=True)
class DecoderConfig:
    root: str  # of the language model's modules, the head apart
    width: int  # of the residual stream
    context: int
    norm_first: bool  # before each branch, or else after its sum with the residual stream
    activation: _native.Activation
    embedding: LinearSpec
    positions: LinearSpec | None  # a learned table
    position_offset: int
    projections: tuple[LinearSpec, ...]  # into and out of a stream that is wider than the embedding, or none
    layer_embeddings: LayerEmbeddingsSpec | None
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    head: LinearSpec | None  # None if it is the embedding
    embedding_gain: float
    branch_gain: float
    logit_gain: float
    logit_cap: float

    def parts(self, kind: type[T]) -> Iterator[T]:
        """All of that kind, at any depth."""
        return _within(self, kind)

    @property
    def ropes(self) -> list[Table]:
        return list(dict.fromkeys(self.parts(Table)))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor, as floats."""
        shapes = {tensor.name: tensor.shape for tensor in self.parts(FloatSpec)}
        for linear in self.parts(LinearSpec):
            shapes[f"{linear.name}.weight"] = (linear.k, linear.n) if linear.transposed else (linear.n, linear.k)
            shapes |= {linear.bias: (linear.n,)} if linear.has_bias and linear.expert is None else {}
        for norm in (norm for norm in self.parts(NormSpec) if norm.name):
            shapes |= {f"{norm.name}.{leaf}": (norm.width,) for leaf in (norm.leaf, "bias")[: 1 + norm.centred]}
        return shapes

    def beyond_plain_attention(self) -> str | None:
        """The first of its features that only the CPU's decoder has."""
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
    elif isinstance(part, tuple) or (is_dataclass(part) and not isinstance(part, LinearSpec | Table)):
        for inner in part if isinstance(part, tuple) else (getattr(part, field.name) for field in fields(part)):
            yield from _within(inner, kind)
