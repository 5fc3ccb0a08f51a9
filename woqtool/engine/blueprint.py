"""A checkpoint's config, read as the native decoder's settings. It loads no weight."""

import json
from dataclasses import dataclass

from woqtool import _native
from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine import rope
from woqtool.engine.families import ACTIVATIONS, Config, Family, Unsupported, family_of
from woqtool.errors import first_line

HEAD = "lm_head"
DEFAULT_EPSILON = 1e-5  # torch's, for a family whose config has none
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Blueprint:
    family: Family
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    context: int
    activation: _native.Activation
    epsilon: float
    norm_first: bool
    final_norm: bool
    norm_weights: bool
    biased: tuple[str, ...]  # those of a layer's linears that have a bias
    tied: bool
    rope_frequencies: list[float]
    rope_gain: float
    windows: list[int]  # for each layer; 0 for none
    score_scales: list[float]

    def outer(self, module: str) -> str:
        return f"{self.family.root}.{module}"

    def inner(self, layer: int, module: str = "") -> str:
        return f"{self.family.root}.{self.family.layer}.{layer}.{module}".rstrip(".")

    def linears(self) -> list[str]:
        family = self.family
        inner = (*family.qkv, family.attention_out, *family.up, family.down)
        return [self.inner(layer, module) for layer in range(len(self.windows)) for module in inner]

    def norms(self) -> list[str]:
        family = self.family
        inner = (family.attention_norm, family.mlp_norm, *(family.head_norms or ()))
        final = [self.outer(family.final_norm)] if self.final_norm else []
        return [*(self.inner(layer, module) for layer in range(len(self.windows)) for module in inner), *final]


def read_blueprint(checkpoint: Checkpoint) -> Blueprint:
    """Raises Unsupported unless every key and every tensor is understood."""
    if fmt.RESOLVED + "config.json" not in checkpoint.extents:
        raise Unsupported("a checkpoint without a resolved config")
    if any(layer.permuted for layer in checkpoint.layers.values()):
        raise Unsupported("act-order groups")
    try:
        config = json.loads(checkpoint.read(fmt.RESOLVED + "config.json").tobytes())
    except (RecursionError, ValueError) as error:
        raise Unsupported("a config that is not JSON") from error
    blueprint = interpret(config)
    present = {*checkpoint.floats, *(f"{name}.weight" for name in checkpoint.layers)} - set(checkpoint.ignored)
    account_for_tensors(present, blueprint)
    return blueprint


def interpret(config: Config) -> Blueprint:
    try:
        return _interpret(config)
    except (AttributeError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unsupported(f"this config ({type(error).__name__}: {first_line(error)})") from error


def _interpret(config: Config) -> Blueprint:
    family = family_of(config)
    values = {name: config[key] for name, key in family.keys.items() if config.get(key) is not None}
    sizes = {name: value for name, value in values.items() if type(value) is int}
    width, heads, layers = sizes["width"], sizes["heads"], range(min(sizes["layers"], MAX_LAYERS))
    head_size = sizes.get("head_size", width // heads)
    if values["activation"] not in ACTIVATIONS:
        raise Unsupported(f"the activation {values['activation']}")
    if head_size > _native.MAX_HEAD_SIZE or (family.positions is None and head_size % 2):
        raise Unsupported(f"heads of size {head_size}")
    frequencies, gain = ([], 1.0) if family.positions else rope.frequencies(values["rope"], head_size)
    norm_first = bool(values.get("norm_first", True))
    return Blueprint(
        family,
        width,
        heads,
        sizes.get("kv_heads", heads),
        head_size,
        sizes.get("mlp_width", 4 * width),
        rope.context(values.get("rope"), sizes["context"]),
        ACTIVATIONS[values["activation"]],
        float(values.get("epsilon", DEFAULT_EPSILON)),
        norm_first,
        final_norm=norm_first and not values.get("no_final_norm"),
        norm_weights=bool(values.get("norm_weights", True)),
        biased=_biased(family, config),
        tied=bool(config["tie_word_embeddings"]),
        rope_frequencies=frequencies,
        rope_gain=gain,
        windows=[int(family.window(config, layer) or 0) for layer in layers],
        score_scales=[family.score_scale(config, layer, head_size) for layer in layers],
    )


def _biased(family: Family, config: Config) -> tuple[str, ...]:
    parts = (family.qkv, (family.attention_out,), (*family.up, family.down))
    switches = (config[switch] if isinstance(switch, str) else switch for switch in family.biases)
    return tuple(module for modules, switch in zip(parts, switches, strict=True) if switch for module in modules)


def matrix_shapes(blueprint: Blueprint, vocabulary: int) -> dict[str, tuple[int, int]]:
    """[outputs, inputs] of each block's linears and of the tables, by module."""
    family, width = blueprint.family, blueprint.width
    queries, keys = blueprint.heads * blueprint.head_size, blueprint.kv_heads * blueprint.head_size
    qkv = (queries, keys, keys) if len(family.qkv) == 3 else (queries + 2 * keys,)
    inner = {name: (outputs, width) for name, outputs in zip(family.qkv, qkv, strict=True)}
    inner |= dict.fromkeys(family.up, (blueprint.mlp_width, width))
    inner |= {family.attention_out: (width, queries), family.down: (width, blueprint.mlp_width)}
    shapes = {blueprint.inner(layer, name): inner[name] for layer in range(len(blueprint.windows)) for name in inner}
    shapes[blueprint.outer(family.embedding)] = (vocabulary, width)
    if not blueprint.tied:
        shapes[HEAD] = (vocabulary, width)
    if family.positions:
        shapes[blueprint.outer(family.positions)] = (blueprint.context + family.position_offset, width)
    return shapes


def account_for_tensors(present: set[str], blueprint: Blueprint) -> None:
    family = blueprint.family
    tables = [blueprint.outer(name) for name in (family.embedding, family.positions) if name]
    required = {f"{name}.weight" for name in (*blueprint.linears(), *tables, *[HEAD] * (not blueprint.tied))}
    if blueprint.norm_weights:
        kinds = ("weight", "bias") if family.centred_norm else ("weight",)
        required |= {f"{name}.{kind}" for name in blueprint.norms() for kind in kinds}
    required |= {
        f"{blueprint.inner(layer, name)}.bias" for layer in range(len(blueprint.windows)) for name in blueprint.biased
    }
    optional = {f"{blueprint.outer(name)}.weight" for name in family.projections or ()}
    if strangers := present - required - optional:
        raise Unsupported(f"the tensor {min(strangers)}")
    if missing := required - present:
        raise Unsupported(f"a model without {min(missing)}")
