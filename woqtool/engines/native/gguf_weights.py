"""Decides whether the native decoder can run a GGUF, and supplies the file's own blocks to it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import Unsupported
from woqtool.engines.native.weights import GgufRows, StoredMatrix, Weights
from woqtool.families.decoder import interpret
from woqtool.families.specs import AttentionSpec, DecoderConfig, DeltaNetSpec, LayerSpec, LinearSpec
from woqtool.quant.gguf.types import F32
from woqtool.quant.layer import Layer
from woqtool.runtime.panels import GGUF_TYPES
from woqtool.storage.gguf.config import config_of
from woqtool.storage.gguf.header import damaged
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.settings import ROPE_FACTORS, GgufModel, describe
from woqtool.storage.gguf.vocabulary import Vocabulary


class GgufWeights(Weights):
    """Raises Unsupported unless the native engine knows every key, tensor and type, and the tokenizer."""

    file: GgufFile

    def __init__(self, file: GgufFile, device: str = "cpu") -> None:
        self.file, described = file, config_of(file)
        model, config = describe(described), interpret(described)
        self._shapes = config.shapes()
        self._places = _places(model, config)
        has_factors = model.architecture.has_llama3_rope and ROPE_FACTORS in file.tensors
        self._require_tensors({*model.rope_tensors, *([ROPE_FACTORS] if has_factors else [])}, device)
        factors = file.decode(ROPE_FACTORS) if has_factors else None
        self.config = config._replace(layers=tuple(self._as_stored(layer, factors) for layer in config.layers))
        self.packed = {}
        self.floats = {ours: file.floats[x.theirs] for ours, (x, *_) in self._places.items() if x.theirs in file.floats}
        self._vocabulary = vocabulary = Vocabulary(file)
        if vocabulary.unknown_keys:
            raise Unsupported(f"the setting {min(vocabulary.unknown_keys)[:80]}")
        self.tokenizer = vocabulary.rebuilt()
        if len(vocabulary.tokens) != config.embedding.n:
            raise Unsupported(f"a vocabulary of {len(vocabulary.tokens):,} with {config.embedding.n:,} embeddings")

    def stop_tokens(self) -> frozenset[int]:
        return self._vocabulary.stop_tokens

    def prepare(self) -> None:
        self.file.paths()  # A file on the Hub is downloaded once, or each tensor would be a request of its own.
        self.file.verify()

    def matrices(self, linears: Sequence[LinearSpec], panel: int = 1) -> Iterator[StoredMatrix]:
        file = self.file

        def kind(piece: tuple[str, NDArray[np.uint8]]) -> object:
            return object() if piece[0] in file.floats else file.tensors[piece[0]].kind

        for _, neighbours in itertools.groupby(itertools.chain(*map(self._pieces, linears)), kind):
            (name, *_), rows = zip(*neighbours, strict=True)
            data = np.concatenate(rows) if rows[1:] else rows[0]
            yield data.view(file.floats[name].dtype) if name in file.floats else GgufRows(file.tensors[name].kind, data)

    def read(self, name: str) -> NDArray[np.floating[Any]]:
        """A tensor that the converter has changed comes in fp64, so that the loader gets the file's values back."""
        values = np.empty(self._shapes[name], np.float64 if self._places[name][0].change else np.float32)
        for place in self._places[name]:
            with np.errstate(all="ignore"):
                place.restore(self.file.decode(place.theirs).astype(values.dtype), values)
        return values

    def _pieces(self, spec: LinearSpec) -> Iterator[tuple[str, NDArray[np.uint8]]]:
        """Yields the linear's rows in the decoder's order, with the name of each tensor that has some of them."""
        for place in self._places[f"{spec.name}.weight" if spec.expert is None else spec.name.rpartition(".")[0]]:
            count = place.shape[-2]
            first = count * (spec.expert or 0)
            order = np.full(spec.n, -1)  # the tensor's row for each row of the model
            order[slice(None) if place.rows is None else place.rows] = np.arange(count)
            if len(wanted := order[spec.rows][order[spec.rows] >= 0]):
                rows = self.file.read(place.theirs, slice(first, first + count))
                yield place.theirs, rows if np.array_equal(wanted, np.arange(count)) else rows[wanted]

    def _require_tensors(self, for_rope: set[str], device: str) -> None:
        file, needed = self.file, {place.theirs: place for parts in self._places.values() for place in parts}
        if unexpected := file.used_tensors() - needed.keys() - for_rope:
            raise Unsupported(f"the tensor {min(unexpected)}")
        if missing := needed.keys() - file.tensors.keys():
            raise Unsupported(f"a model without {min(missing)}")
        for name, place in needed.items():
            tensor = file.tensors[name]
            if tensor.kind not in GGUF_TYPES:
                raise Unsupported(f"{tensor.kind}, the type of {name}")
            if device != "cpu" and name not in file.floats:
                raise Unsupported(f"{tensor.kind} on a SYCL device")
            if not place.fits(tensor.shape) or (tensor.size, tensor.shape[-1]) != (place.size, place.shape[-1]):
                raise damaged(file.label, f"{name} is {list(tensor.shape)}, and its keys call for {list(place.shape)}")

    def _as_stored(self, layer: LayerSpec, factors: NDArray[np.float32] | None) -> LayerSpec:
        """Returns the layer with the file's order of a delta net's heads, or its divisors of RoPE's frequencies."""
        mixer = layer.mixer
        if isinstance(mixer, DeltaNetSpec):
            return layer._replace(mixer=mixer._replace(tiled_heads=True))
        if factors is None or not isinstance(mixer, AttentionSpec) or not mixer.rope:
            return layer
        if factors.shape != (len(mixer.rope.frequencies),) or not (factors > 0).all():
            raise damaged(self.file.label, f"{ROPE_FACTORS} doesn't fit its keys")
        frequencies = tuple((np.array(mixer.rope.frequencies) / factors).tolist())
        return layer._replace(mixer=mixer._replace(rope=mixer.rope._replace(frequencies=frequencies)))


def _places(model: GgufModel, config: DecoderConfig) -> dict[str, list[Place]]:
    """Returns the places of each of the decoder's tensors. A stack of experts may be two tensors in the file."""
    linears = {spec.name: Layer(spec.name, spec.n, spec.k, F32, "", "linear") for spec in config.parts(LinearSpec)}
    others = {name: shape for name, shape in config.shapes().items() if name.removesuffix(".weight") not in linears}
    found = defaultdict(list)
    for place in places(model, others, linears.values()):
        # A delta net keeps the file's order of heads, since a block may span two of them and can't be split.
        found[place.ours].append(
            replace(place, rows=None, column_runs=None) if ".linear_attn." in place.ours else place
        )
    return dict(found)
