"""A GGUF as a float model that torch runs, from nothing but the file."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.base.errors import Unsupported
from woqtool.engines.torch.engine import TorchEngine
from woqtool.sources.gguf_config import assets_of, source_places
from woqtool.sources.source import SourceModel
from woqtool.sources.structure import Structure
from woqtool.storage.gguf.names import Place
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.settings import ROPE_FACTORS, ROPE_TENSORS, describe
from woqtool.storage.gguf.vocabulary import Vocabulary
from woqtool.storage.safetensors import TensorSpec
from woqtool.tokenization.interface import Tokenizer


@dataclass(frozen=True, eq=False)
class DecodedTensor:
    """A tensor of a GGUF, decoded to fp32 in the layout of the transformers model."""

    file: GgufFile
    places: list[Place]  # The file may hold the tensor in two parts.
    spec: TensorSpec

    @property
    def streams(self) -> bool:
        place = self.places[0]
        return bool(place.experts) or (place.is_matrix and place.rows is None and not place.flipped)

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        count = self.spec.shape[0]
        start, stop, _ = (rows if rows and self.streams else slice(None)).indices(count)
        values = np.empty((stop - start, *self.spec.shape[1:]), np.float32)
        for place in self.places:
            each = math.prod(place.shape[1:-1])  # the file's rows for each index of this tensor's first axis
            wanted = slice(start * each, stop * each) if self.streams else slice(None)
            with np.errstate(all="ignore"):
                place.restore(self.file.decode(place.theirs, wanted), values)
        return values if self.streams else values[rows or ...]


class DecodedModel(SourceModel):
    """A GGUF as a source with no location. Raises Unsupported if transformers has no model that matches the file."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.label = file.label
        self.ignored = []
        self._latest_expert = None
        self.assets = assets_of(file)
        self.structure = Structure(self.assets)
        self.places = source_places(self)
        self.download()  # Otherwise each tensor's first row would be a request of its own.
        parts = defaultdict(list)
        for place in self.places:
            if place.theirs not in file.tensors or not place.fits(file.tensors[place.theirs].shape):
                raise Unsupported(f"a file whose {place.theirs} is missing, or doesn't fit its settings")
            file.decode(place.theirs, slice(0, 1))  # A type that can't be decoded fails now.
            parts[place.ours].append(place)
        if others := file.used_tensors() - {*ROPE_TENSORS, *(place.theirs for place in self.places)}:
            raise Unsupported(f"the tensor {min(others)}")
        self.specs = {name: TensorSpec(np.dtype(np.float32), self.structure.shapes[name]) for name in parts}
        self.tensors = {name: DecodedTensor(file, parts[name], spec) for name, spec in self.specs.items()}

    def download(self) -> None:
        self.file.paths()


class DecodedEngine(TorchEngine):
    file: GgufFile
    places: list[Place]

    @classmethod
    def of_file(cls, file: GgufFile, threads: int, streamed: bool = False) -> "DecodedEngine":
        """When `streamed`, the matrices are decoded at each use, and each expert is a module of its own."""
        model = DecodedModel(file)
        engine = cls.of_float(model, threads, streamed=streamed)
        engine.file, engine.places = file, model.places
        is_in_config = ROPE_FACTORS in describe(model.assets.resolved_config).rope_tensors
        if is_in_config or ROPE_FACTORS not in file.tensors:
            return engine
        for name, frequencies in engine.model.named_buffers():
            if name.endswith("inv_freq"):
                if file.tensors[ROPE_FACTORS].shape != frequencies.shape:
                    raise Unsupported(f"a file whose {ROPE_FACTORS} doesn't fit its settings")
                frequencies.data = frequencies / torch.from_numpy(file.decode(ROPE_FACTORS))
        return engine

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Vocabulary(self.file).rebuilt()

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return Vocabulary(self.file).stop_tokens
