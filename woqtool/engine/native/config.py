"""A checkpoint's config, read as a spec for each of the native decoder's layers. It loads no weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from woqtool import _native
from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine import rope
from woqtool.engine.config_keys import Config, require_known_keys
from woqtool.engine.native.families import ACTIVATIONS, FAMILIES, Family
from woqtool.errors import InputError, Unsupported, first_line

DEFAULT_EPSILON = 1e-5  # torch's, for a family whose config has none
MAX_LAYERS = 1024


@dataclass(frozen=True)
class LinearSpec:
    """A linear, or a table whose rows are looked up."""

    name: str  # of its module
    n: int
    k: int
    has_bias: bool = False
    transposed: bool = False  # as floats it is stored [k, n]


@dataclass(frozen=True)
class NormSpec:
    name: str
    width: int
    epsilon: float
    centred: bool  # LayerNorm, and not RMSNorm
    has_weight: bool


@dataclass(frozen=True)
class AttentionSpec:
    norm: NormSpec
    qkv: tuple[LinearSpec, ...]
    out: LinearSpec
    heads: int
    kv_heads: int
    head_size: int
    head_norms: tuple[NormSpec, ...]  # of queries and of keys, or none
    rope: tuple[list[float], float]  # its frequencies, if it has any, and its gain
    window: int  # 0 for none
    score_scale: float


@dataclass(frozen=True)
class FeedForwardSpec:
    norm: NormSpec
    up: tuple[LinearSpec, ...]  # if there are two, the first gates the second
    down: LinearSpec
    activation: _native.Activation


@dataclass(frozen=True)
class LayerSpec:
    name: str
    mixer: AttentionSpec
    feed_forward: FeedForwardSpec
    norm_first: bool  # before each branch, or else after its sum with the residual stream


@dataclass(frozen=True)
class DecoderConfig:
    width: int  # of the residual stream
    context: int
    embedding: LinearSpec
    positions: LinearSpec | None  # a learned table
    position_offset: int
    projections: tuple[LinearSpec, ...]  # into and out of a stream that is wider than the embedding, or none
    layers: list[LayerSpec]
    final_norm: NormSpec | None
    head: LinearSpec | None  # None if it is the embedding

    def linears(self) -> Iterator[LinearSpec]:
        yield from filter(None, (self.embedding, self.positions, *self.projections, self.head))
        for layer in self.layers:
            yield from (*layer.mixer.qkv, layer.mixer.out, *layer.feed_forward.up, layer.feed_forward.down)

    def norms(self) -> Iterator[NormSpec]:
        for layer in self.layers:
            yield from (layer.mixer.norm, *layer.mixer.head_norms, layer.feed_forward.norm)
        yield from filter(None, [self.final_norm])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor, as floats."""
        shapes: dict[str, tuple[int, ...]] = {}
        for linear in self.linears():
            shapes[f"{linear.name}.weight"] = (linear.k, linear.n) if linear.transposed else (linear.n, linear.k)
            shapes |= {f"{linear.name}.bias": (linear.n,)} if linear.has_bias else {}
        for norm in (norm for norm in self.norms() if norm.has_weight):
            shapes |= {f"{norm.name}.{leaf}": (norm.width,) for leaf in ("weight", "bias")[: 2 if norm.centred else 1]}
        return shapes


def read_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Raises Unsupported unless every key and every tensor is understood."""
    if any(layer.permuted for layer in checkpoint.layers.values()):
        raise Unsupported("act-order groups")
    try:
        resolved = checkpoint.json_file(fmt.RESOLVED + "config.json")
    except InputError as error:
        raise Unsupported("a config that can't be read") from error
    if not resolved:
        raise Unsupported("a checkpoint without a resolved config")
    config = interpret(resolved)
    present, required = {*checkpoint.used_floats, *(f"{name}.weight" for name in checkpoint.layers)}, config.shapes()
    if strangers := present - required.keys():
        raise Unsupported(f"the tensor {min(strangers)}")
    if missing := required.keys() - present:
        raise Unsupported(f"a model without {min(missing)}")
    return config


def interpret(config: Config) -> DecoderConfig:
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the model type {config.get('model_type')}")
    try:
        require_known_keys(config, family.known_keys)
        return _Reading(family, config).decoder()
    except (AttributeError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unsupported(f"this config ({type(error).__name__}: {first_line(error)})") from error


class _Reading:
    """A config, through its family's row."""

    def __init__(self, family: Family, config: Config) -> None:
        self._family, self._config = family, config
        self._values: dict[str, Any] = {
            name: config[key] for name, key in family.keys.items() if config.get(key) is not None
        }
        self._sizes = {name: value for name, value in self._values.items() if type(value) is int}
        self._width = self._sizes["width"]
        self._norm_first = bool(self._values.get("norm_first", True))

    def decoder(self) -> DecoderConfig:
        family, width, root = self._family, self._width, self._family.root
        vocabulary, outer = self._config["vocab_size"], self._sizes.get("embedding_width", width)
        context = rope.context(self._values.get("rope"), self._sizes["context"])
        positions = LinearSpec(f"{root}.{family.positions}", context + family.position_offset, width)
        projections = (LinearSpec(f"{root}.project_in", width, outer), LinearSpec(f"{root}.project_out", outer, width))
        has_final_norm = self._norm_first and not self._values.get("no_final_norm")
        return DecoderConfig(
            width,
            context,
            LinearSpec(f"{root}.{family.embedding}", vocabulary, outer),
            positions if family.positions else None,
            family.position_offset,
            projections if outer != width else (),
            [self._layer(index) for index in range(min(self._sizes["layers"], MAX_LAYERS))],
            self._norm(f"{root}.{family.final_norm}", width) if has_final_norm else None,
            None if self._config["tie_word_embeddings"] else LinearSpec("lm_head", vocabulary, outer),
        )

    def _layer(self, index: int) -> LayerSpec:
        name = f"{self._family.root}.{self._family.layer}.{index}"
        return LayerSpec(name, self._attention(name, index), self._feed_forward(name), self._norm_first)

    def _attention(self, layer: str, index: int) -> AttentionSpec:
        family, width, heads = self._family, self._width, self._sizes["heads"]
        kv_heads, size = self._sizes.get("kv_heads", heads), self._sizes.get("head_size", width // heads)
        if size > _native.MAX_HEAD_SIZE or (family.positions is None and size % 2):
            raise Unsupported(f"heads of size {size}")
        outputs = [heads * size, kv_heads * size, kv_heads * size]
        outputs = outputs if len(family.qkv) == 3 else [sum(outputs)]
        projection = partial(self._linear, family.biases[0])
        return AttentionSpec(
            self._norm(f"{layer}.{family.attention_norm}", width),
            tuple(projection(f"{layer}.{name}", n, width) for name, n in zip(family.qkv, outputs, strict=True)),
            self._linear(family.biases[1], f"{layer}.{family.attention_out}", width, heads * size),
            heads,
            kv_heads,
            size,
            tuple(self._norm(f"{layer}.{name}", size) for name in family.head_norms or ()),
            ([], 1.0) if family.positions else rope.frequencies(self._values["rope"], size),
            int(family.window(self._config, index) or 0),
            family.score_scale(self._config, index, size),
        )

    def _feed_forward(self, layer: str) -> FeedForwardSpec:
        family, width, inner = self._family, self._width, self._sizes.get("mlp_width", 4 * self._width)
        if (activation := self._values["activation"]) not in ACTIVATIONS:
            raise Unsupported(f"the activation {activation}")
        return FeedForwardSpec(
            self._norm(f"{layer}.{family.mlp_norm}", width),
            tuple(self._linear(family.biases[2], f"{layer}.{name}", inner, width) for name in family.up),
            self._linear(family.biases[2], f"{layer}.{family.down}", width, inner),
            ACTIVATIONS[activation],
        )

    def _linear(self, bias: str | bool, name: str, n: int, k: int) -> LinearSpec:
        return LinearSpec(
            name, n, k, bool(self._config[bias] if isinstance(bias, str) else bias), self._family.transposed
        )

    def _norm(self, name: str, width: int) -> NormSpec:
        epsilon, has_weight = self._values.get("epsilon", DEFAULT_EPSILON), self._values.get("norm_weights", True)
        return NormSpec(name, width, float(epsilon), self._family.centred_norm, bool(has_weight))
