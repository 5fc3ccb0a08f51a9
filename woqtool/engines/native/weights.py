"""What the native engine reads from a model's file, whatever its format, and how a checkpoint supplies that."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from woqtool.families.config_keys import language_model
from woqtool.families.specs import DecoderConfig, LinearSpec
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.weight import QuantizedWeight, stack
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.model_file import ModelFile
from woqtool.storage.safetensors import TensorSpec
from woqtool.tokenization.interface import Tokenizer, stop_tokens


class GgufRows(NamedTuple):
    """A matrix in one of GGUF's block types."""

    kind: str
    data: NDArray[np.uint8]  # [n, the bytes of a row]


StoredMatrix = QuantizedWeight | GgufRows | NDArray[Any]  # An array is [n, k] floats.


class Weights(ABC):
    """A file that the native decoder understands. Tensors have the names and the layout that `config` gives them."""

    file: ModelFile
    config: DecoderConfig
    tokenizer: Tokenizer
    # A SYCL device's memory is planned from these two.
    packed: Mapping[str, fmt.PackedLayer]
    floats: Mapping[str, TensorSpec]

    @abstractmethod
    def stop_tokens(self) -> frozenset[int]: ...

    @abstractmethod
    def matrices(self, linears: Sequence[LinearSpec], panel: int = 1) -> Iterator[StoredMatrix]:
        """Yields the rows of linears that share an input. Neighbours on the same grid are fused, so that their input is
        rounded once, unless their rows would be padded to a multiple of `panel`."""

    @abstractmethod
    def read(self, name: str) -> NDArray[np.floating[Any]]:
        """Returns a tensor that is no matrix of a linear, in fp32 or wider."""

    def prepare(self) -> None:  # noqa: B027
        """Does whatever checks must come before the matrices are read, and raises if the file is damaged."""


class CheckpointWeights(Weights):
    file: Checkpoint

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        self.file, self.config, self.tokenizer = checkpoint, config, checkpoint.tokenizer()
        self.packed, self.floats = checkpoint.layers, checkpoint.used_floats
        resolved = checkpoint.json_file(fmt.RESOLVED + "config.json")
        self._stops = (checkpoint.generation_config() or {**language_model(resolved), **resolved}).get("eos_token_id")

    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._stops, self.tokenizer)

    def matrices(self, linears: Sequence[LinearSpec], panel: int = 1) -> Iterator[StoredMatrix]:
        layers = self.packed

        def kind(spec: LinearSpec) -> object:
            return layers[spec.name].grid if spec.name in layers and layers[spec.name].n % panel == 0 else object()

        for _, neighbours in itertools.groupby(linears, kind):
            first, *_ = fused = list(neighbours)
            if first.name in layers:
                yield stack([self.file.weight(spec.name).rows(spec.rows) for spec in fused])
            else:
                values = self.file.read(f"{first.name}.weight")
                values = values if values.dtype in FLOAT_NAMES else to_float32(values)
                yield (values.T if first.transposed else values)[first.rows]

    def read(self, name: str) -> NDArray[np.float32]:
        return to_float32(self.file.read(name))
