"""A GGUF as a float model that torch runs, from nothing but the file."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.checkpoint.container import TensorSpec
from woqtool.engine.interface import Tokenizer
from woqtool.errors import Unsupported
from woqtool.formats.gguf.names import ROPE_FACTORS, Place, places
from woqtool.formats.gguf.reader import GgufFile
from woqtool.formats.gguf.settings import config_of
from woqtool.formats.gguf.vocabulary import Vocabulary
from woqtool.models.model_files import CONFIG
from woqtool.models.source import SourceModel
from woqtool.models.torch_engine import TorchEngine


@dataclass(frozen=True, eq=False)
class DecodedTensor:
    """Laid out as the model has it."""

    file: GgufFile
    place: Place
    spec: TensorSpec

    @property
    def streams(self) -> bool:
        return len(self.spec.shape) > 1 and not self.place.heads and not self.place.flipped

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        if self.streams:
            return self.file.decode(self.place.theirs, rows or slice(None))
        values = self.file.decode(self.place.theirs)
        values = values[self.place.row_order(len(values)).argsort()]
        return np.ascontiguousarray((values.T if self.place.flipped else values)[rows or ...])


class DecodedModel(SourceModel):
    """Raises Unsupported for a file that it can't stand for."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.label, self.ignored = file, file.label, []
        self._set_files({CONFIG: json.dumps(config_of(file.keys, file.tensors)).encode()})
        self.places = places(self.structure.parameters, self.assets.resolved_config)
        self.tensors = {}
        for place in self.places:
            shape, found = self.structure.shapes[place.ours], file.tensors.get(place.theirs)
            if found is None or found.shape != shape[:: -1 if place.flipped else 1]:
                raise Unsupported(f"a file whose {place.theirs} is missing, or doesn't fit its settings")
            file.decode(place.theirs, slice(0, 1))  # a type that can't be decoded shows now
            self.tensors[place.ours] = DecodedTensor(file, place, TensorSpec(np.dtype(np.float32), shape))
        if others := file.tensors.keys() - {ROPE_FACTORS, *(place.theirs for place in self.places)}:
            raise Unsupported(f"the tensor {min(others)}")
        self.specs = {name: tensor.spec for name, tensor in self.tensors.items()}

    def download(self) -> None:
        self.file.paths()


class DecodedEngine(TorchEngine):
    file: GgufFile

    @classmethod
    def of_file(cls, file: GgufFile, threads: int, batches_only: bool = False) -> "DecodedEngine":
        engine = cls.of_float(DecodedModel(file), threads, batches_only)
        engine.file = file
        for name, frequencies in engine.model.named_buffers() if ROPE_FACTORS in file.tensors else ():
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
