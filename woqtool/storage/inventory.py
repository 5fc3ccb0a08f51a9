"""What a model file holds or will hold, and the summary of it that `inspect` and `quantize` report."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from woqtool.quant.layer import Layer, bits_per_weight
from woqtool.storage.checkpoint.contents import Contents
from woqtool.storage.safetensors import DTYPE_NAMES, TensorSpec


class FileFormat(NamedTuple):
    name: str  # in JSON output
    suffix: str


CHECKPOINT, GGUF = FileFormat("woq", ".safetensors"), FileFormat("gguf", ".gguf")


class Inventory:
    """What a plan and a finished file have in common. All of it is known without reading any weight."""

    format: ClassVar[FileFormat]
    layers: Mapping[str, Layer]  # in the model's order
    floats: Mapping[str, TensorSpec]  # the tensors that are not quantized
    ignored: Sequence[str]  # the names among `floats` that are no part of the model
    source: Mapping[str, Any]  # the file's record of which float model it was made from
    settings: Mapping[str, Any]  # the options that woq made the file with

    @property
    def file_bytes(self) -> int:
        raise NotImplementedError

    @property
    def used_floats(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.floats.items() if name not in self.ignored}

    @property
    def contents(self) -> Contents | None:
        """What an export would be made from, or None if woq doesn't export files of this format."""
        return None

    def summary(self, file_bytes: int | None = None) -> dict[str, Any]:
        """`file_bytes` is the size to report, if the same tensors are stored in some other way."""
        layers, floats, file_bytes = self.layers.values(), self.used_floats, file_bytes or self.file_bytes
        sizes = {
            "linears": sum(layer.nbytes for layer in layers if layer.role == "linear"),
            "head_and_embedding": sum(layer.nbytes for layer in layers if layer.role != "linear"),
            "floats": sum(spec.nbytes for spec in self.floats.values()),
        }
        return {
            "source": self.source,
            "settings": self.settings,
            "bits_per_weight": bits_per_weight(layers),
            "file_bytes": file_bytes,
            "parameters": sum(layer.n * layer.k for layer in layers) + sum(spec.size for spec in floats.values()),
            "bytes": sizes | {"header_and_files": file_bytes - sum(sizes.values())},
            "layers": {layer.name: layer.describe() | _sizes(layer) for layer in layers},
            "float_matrices": {
                name: {"dtype": DTYPE_NAMES[spec.dtype], "shape": list(spec.shape), "bytes": spec.nbytes}
                for name, spec in floats.items()
                if len(spec.shape) >= 2
            },
            "ignored": sorted(self.ignored),
        }


def _sizes(layer: Layer) -> dict[str, Any]:
    bits = 8 * layer.nbytes / (layer.n * layer.k)
    return {"role": layer.role, "shape": [layer.n, layer.k], "bytes": layer.nbytes, "bits_per_weight": bits}
