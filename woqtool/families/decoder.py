"""Turns a model's config into a spec for each layer of the native decoder, without loading any weight."""

from typing import Any

from woqtool import _native
from woqtool.base.errors import Unsupported
from woqtool.families import rope
from woqtool.families.config_keys import Config, language_model, malformed_as_unsupported, require_known, rope_of_layer
from woqtool.families.row import Family, Mixture
from woqtool.families.specs import (
    AttentionSpec,
    ConvolutionSpec,
    DecoderConfig,
    DeltaNetSpec,
    ExpertsSpec,
    FloatSpec,
    LayerEmbeddingsSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    NormSpec,
    OwnEmbeddingSpec,
)
from woqtool.families.table import FAMILIES

ACTIVATIONS = {
    "silu": _native.Activation.SILU,
    "swish": _native.Activation.SILU,
    "gelu": _native.Activation.GELU,
    "gelu_new": _native.Activation.GELU_TANH,
    "gelu_pytorch_tanh": _native.Activation.GELU_TANH,
    "relu": _native.Activation.RELU,
}
DEFAULT_EPSILON = 1e-5  # torch's default, for a family whose config has none
MAX_LAYERS = 1024
MAX_EXPERTS = 4096


@malformed_as_unsupported()
def interpret(outer: Config) -> DecoderConfig:
    """Returns the decoder that a resolved config calls for. Raises Unsupported if the native engine can't run it."""
    config = language_model(outer)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the model type {config.get('model_type')}")
    require_known(config, family.known_keys, family.fixed)
    return _SpecBuilder(family, config, family.root if config is outer else "model.language_model").decoder()


class _SpecBuilder:
    def __init__(self, family: Family, config: Config, root: str) -> None:
        self._family, self._config, self._root = family, config, root
        self._values: dict[str, Any] = {
            name: config[key] for name, key in family.keys.items() if config.get(key) is not None
        }
        self._sizes = {name: value for name, value in self._values.items() if type(value) is int}
        self._width = self._sizes["width"]
        self._depth = min(self._sizes["layers"], MAX_LAYERS)
        self._context = rope.context(self._values.get("rope"), self._sizes["context"])

    def decoder(self) -> DecoderConfig:
        family, width, root, values = self._family, self._width, self._root, self._values
        vocabulary = self._config["vocab_size"]
        outer = self._sizes.get("embedding_width", width)
        positions = LinearSpec(f"{root}.{family.positions}", self._context + family.position_offset, width)
        projections = (LinearSpec(f"{root}.project_in", width, outer), LinearSpec(f"{root}.project_out", outer, width))
        norm_first = bool(values.get("norm_first", True))
        if family.activation is None and values["activation"] not in ACTIVATIONS:
            raise Unsupported(f"the activation {values['activation']}")
        return DecoderConfig(
            root=root,
            width=width,
            context=self._context,
            norm_first=norm_first,
            activation=ACTIVATIONS[values["activation"]] if family.activation is None else family.activation,
            embedding=LinearSpec(f"{root}.{family.embedding}", vocabulary, outer),
            positions=positions if family.positions else None,
            position_offset=family.position_offset,
            projections=projections if outer != width else (),
            layer_embeddings=self._layer_embeddings(),
            layers=tuple(map(self._layer, range(self._depth))),
            final_norm=self._norm(root, family.final_norm) if norm_first and not values.get("no_final_norm") else None,
            head=None if self._config["tie_word_embeddings"] else LinearSpec("lm_head", vocabulary, outer),
            embedding_gain=float(values.get("embedding_gain", width**0.5 if family.scales_embedding else 1)),
            branch_gain=float(values.get("branch_gain", 1)),
            logit_gain=1 / values.get("logit_divisor", 1),
            logit_cap=float(values.get("logit_cap", 0)),
        )

    def _layer(self, index: int) -> LayerSpec:
        family, name = self._family, f"{self._root}.{self._family.layer}.{index}"
        after_mixer, after_mlp = family.after_norms or (None, None)
        mixture = family.mixture if family.mixture and family.mixture.is_sparse(self._config, index) else None
        return LayerSpec(
            name=name,
            mixer_norm=self._norm(name, family.mixer_norm),
            mixer=self._mixer(name, index),
            after_mixer_norm=self._norm(name, after_mixer),
            mlp_norm=self._norm(name, family.mlp_norm),
            mlp=self._mlp(name, index, mixture),
            experts=self._experts(name, mixture) if mixture else None,
            after_mlp_norm=self._norm(name, after_mlp),
            own_embedding=self._own_embedding(name),
            output_gain=FloatSpec(f"{name}.{family.output_gain}", (1,)) if family.output_gain else None,
        )

    def _mixer(self, layer: str, index: int) -> AttentionSpec | DeltaNetSpec | ConvolutionSpec:
        kind = self._config["layer_types"][index] if "layer_types" in self._family.known_keys else None
        if kind == "linear_attention":
            return self._delta_net(layer)
        return self._convolution(layer) if kind == "conv" else self._attention(layer, index)

    def _attention(self, layer: str, index: int) -> AttentionSpec:
        family, sizes = self._family, self._sizes | self._own_sizes(index)
        heads = sizes["heads"]
        window = int(family.window(self._config, index) or 0)
        kv_heads, size = sizes.get("kv_heads", heads), sizes.get("head_size", self._width // heads)
        if size > _native.MAX_HEAD_SIZE or (family.positions is None and size % 2):
            raise Unsupported(f"heads of size {size}")
        shared = self._shared_layer(index)
        has_rope = not family.positions and family.has_rope(self._config, index)
        query_norm, key_norm = family.head_norms or (None, None)
        spans = (heads, kv_heads) if family.norms_span_heads else (1, 1)
        has_value_norm = family.norms_values and shared is None
        return AttentionSpec(
            inputs=self._projections(layer, heads, kv_heads if shared is None else 0, size, is_global=not window),
            out=self._linear(family.biases.attention_out, f"{layer}.{family.attention_out}", self._width, heads * size),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            query_norm=self._norm(layer, query_norm, spans[0] * size),
            key_norm=self._norm(layer, key_norm if shared is None else None, spans[1] * size),
            value_norm=NormSpec(None, size, self._values["epsilon"], offset=1) if has_value_norm else None,
            rope=rope.table(rope_of_layer(self._config, index), size, self._context) if has_rope else None,
            window=window,
            score_scale=family.score_scale(self._config, index, size),
            shared_layer=shared,
            gated=family.gated_attention,
            sinks=FloatSpec(f"{layer}.{family.sinks}", (heads,)) if family.sinks else None,
        )

    def _projections(self, layer: str, heads: int, kv_heads: int, size: int, is_global: bool) -> tuple[LinearSpec, ...]:
        family = self._family
        outputs = [heads * size * (2 if family.gated_attention else 1), kv_heads * size, kv_heads * size]
        named = zip(family.qkv, outputs if len(family.qkv) == 3 else [sum(outputs)], strict=True)
        queries, *rest = (self._linear(family.biases.qkv, f"{layer}.{name}", n, self._width) for name, n in named if n)
        if rest and is_global and self._values.get("keys_are_values"):
            rest[1] = rest[0]
        if family.gated_attention:
            return queries._replace(alternate=(size, 0)), *rest, queries._replace(alternate=(size, 1))
        return queries, *rest

    def _own_sizes(self, index: int) -> dict[str, int]:
        own = {int(layer): keys for layer, keys in self._values.get("by_layer", {}).items()}.get(index, {})
        names = {self._family.keys.get(name): name for name in ("kv_heads", "head_size")}
        if others := own.keys() - names.keys():
            raise Unsupported(f"a layer with its own {min(others)}")
        return {names[key]: int(value) for key, value in own.items()}

    def _shared_layer(self, index: int) -> int | None:
        """Returns the layer whose KV cache this layer reads, if any: the last of the same type that has a cache."""
        first = self._depth - self._sizes.get("shared_layers", 0)
        kinds = self._config.get("layer_types") or ()
        return max(other for other in range(first) if kinds[other] == kinds[index]) if index >= first else None

    def _delta_net(self, layer: str) -> DeltaNetSpec:
        name, sizes = f"{layer}.linear_attn", self._sizes
        heads, values = sizes["value_heads"], sizes["value_heads"] * sizes["value_size"]
        channels = 2 * sizes["key_heads"] * sizes["key_size"] + values
        parts = {"qkv": channels, "z": values, "b": heads, "a": heads}
        return DeltaNetSpec(
            tuple(LinearSpec(f"{name}.in_proj_{part}", n, self._width) for part, n in parts.items()),
            LinearSpec(f"{name}.out_proj", self._width, values),
            key_heads=sizes["key_heads"],
            key_size=sizes["key_size"],
            value_heads=heads,
            value_size=sizes["value_size"],
            kernel=FloatSpec(f"{name}.conv1d.weight", (channels, 1, sizes["taps"])),
            norm=NormSpec(f"{name}.norm", sizes["value_size"], self._values["epsilon"]),
            log_rates=FloatSpec(f"{name}.A_log", (heads,)),
            step_biases=FloatSpec(f"{name}.dt_bias", (heads,)),
        )

    def _convolution(self, layer: str) -> ConvolutionSpec:
        name, width, has_bias = f"{layer}.conv", self._width, bool(self._values["convolution_bias"])
        return ConvolutionSpec(
            (LinearSpec(f"{name}.in_proj", 3 * width, width, has_bias),),
            LinearSpec(f"{name}.out_proj", width, width, has_bias),
            FloatSpec(f"{name}.conv.weight", (width, 1, self._sizes["taps"])),
            FloatSpec(f"{name}.conv.bias", (width,)) if has_bias else None,
        )

    def _mlp(self, layer: str, index: int, mixture: Mixture | None) -> MlpSpec | None:
        family, names = self._family, [*self._family.up, self._family.down]
        if mixture and not mixture.own_norms:
            if not mixture.shared:
                return None
            names = [name.replace(".", f".{mixture.shared}.", 1) for name in names]
        inner = family.mlp_width(self._config, self._sizes.get("mlp_width", 4 * self._width))
        if self._values.get("doubles_shared_mlp") and self._shared_layer(index) is not None:
            inner *= 2
        n = inner if family.ungated else 2 * inner // len(family.up)
        up = tuple(self._linear(family.biases.mlp, f"{layer}.{name}", n, self._width) for name in names[:-1])
        return MlpSpec(up, self._linear(family.biases.mlp, f"{layer}.{names[-1]}", self._width, inner))

    def _experts(self, name: str, mixture: Mixture) -> ExpertsSpec:
        count, width = min(self._sizes["experts"], MAX_EXPERTS), self._width
        inner = self._sizes.get("expert_width") or self._sizes["mlp_width"]
        up, down = f"{name}.{mixture.experts}.gate_up_proj", f"{name}.{mixture.experts}.down_proj"

        def mlp(expert: int) -> MlpSpec:
            first = LinearSpec(f"{up}.{expert}", 2 * inner, width, mixture.has_biases, expert=expert)
            halves = tuple(first._replace(alternate=(1, half)) for half in (0, 1))
            last = LinearSpec(f"{down}.{expert}", width, inner, mixture.has_biases, expert=expert)
            return MlpSpec(halves if mixture.is_interleaved else (first,), last)

        biases = FloatSpec(f"{up}_bias", (count, 2 * inner)), FloatSpec(f"{down}_bias", (count, width))
        experts = ExpertsSpec(
            router=LinearSpec(f"{name}.{mixture.router}", count, width, mixture.has_biases),
            mlps=tuple(map(mlp, range(count))),
            biases=biases if mixture.has_biases else (),
            chosen=self._sizes["chosen"],
            renormalized=bool(self._values.get("renormalized", True)),
            shared_gate=LinearSpec(f"{name}.mlp.{mixture.shared}_gate", 1, width) if mixture.shared else None,
        )
        if not mixture.own_norms:
            return experts
        before, after, after_mlp = (self._norm(name, norm) for norm in mixture.own_norms)
        routing = experts.router.name.rpartition(".")[0]
        return experts._replace(
            gains=FloatSpec(f"{routing}.per_expert_scale", (count,)),
            router_norm=self._named_norm(routing, width)._replace(gain=width**-0.5, leaf="scale"),
            input_norm=before,
            output_norm=after,
            mlp_output_norm=after_mlp,
        )

    def _layer_embeddings(self) -> LayerEmbeddingsSpec | None:
        if not (size := self._sizes.get("layer_embedding_width")):
            return None
        return LayerEmbeddingsSpec(
            LinearSpec(f"{self._root}.embed_tokens_per_layer", self._sizes["layer_vocabulary"], self._depth * size),
            LinearSpec(f"{self._root}.per_layer_model_projection", self._depth * size, self._width),
            self._named_norm(f"{self._root}.per_layer_projection_norm", size),
        )

    def _own_embedding(self, layer: str) -> OwnEmbeddingSpec | None:
        if not (size := self._sizes.get("layer_embedding_width")):
            return None
        return OwnEmbeddingSpec(
            LinearSpec(f"{layer}.per_layer_input_gate", size, self._width),
            LinearSpec(f"{layer}.per_layer_projection", self._width, size),
            self._named_norm(f"{layer}.post_per_layer_input_norm", self._width),
        )

    def _linear(self, bias: str | bool, name: str, n: int, k: int) -> LinearSpec:
        has_bias = self._config[bias] if isinstance(bias, str) else bias
        return LinearSpec(name, n, k, bool(has_bias), self._family.transposed)

    def _norm(self, owner: str, name: str | None, width: int | None = None) -> NormSpec | None:
        return self._named_norm(f"{owner}.{name}", width or self._width) if name else None

    def _named_norm(self, name: str, width: int) -> NormSpec:
        family, epsilon = self._family, float(self._values.get("epsilon", DEFAULT_EPSILON))
        if not self._values.get("norm_weights", True):
            return NormSpec(None, width, epsilon, family.centred_norm, offset=1)
        return NormSpec(name, width, epsilon, family.centred_norm, family.norm_offset)
