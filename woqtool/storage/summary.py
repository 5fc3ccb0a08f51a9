"""What a checkpoint holds, or would hold: the facts that `inspect` and `quantize` report."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.safetensors import DTYPE_NAMES, TensorSpec


class Layer(Protocol):
    """A checkpoint's, or a GGUF's."""

    @property
    def name(self) -> str: ...
    @property
    def n(self) -> int: ...
    @property
    def k(self) -> int: ...
    @property
    def role(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def metadata(self) -> dict[str, Any]: ...


def bits_per_weight(layers: Iterable[Layer]) -> float | None:
    """Over the block linears: codes, scales and zero points. None if there are none."""
    linears = [layer for layer in layers if layer.role == "linear"]
    weights = sum(layer.n * layer.k for layer in linears)
    return 8 * sum(layer.nbytes for layer in linears) / weights if weights else None


def summarize(
    layers: Collection[Layer], floats: Mapping[str, TensorSpec], ignored: Collection[str], file_bytes: int
) -> dict[str, Any]:
    sizes = {
        "linears": sum(layer.nbytes for layer in layers if layer.role == "linear"),
        "head_and_embedding": sum(layer.nbytes for layer in layers if layer.role != "linear"),
        "floats": sum(spec.nbytes for spec in floats.values()),
    }
    float_weights = sum(spec.size for name, spec in floats.items() if name not in ignored)
    return {
        "bits_per_weight": bits_per_weight(layers),
        "file_bytes": file_bytes,
        "parameters": sum(layer.n * layer.k for layer in layers) + float_weights,
        "bytes": sizes | {"header_and_files": file_bytes - sum(sizes.values())},
        "layers": {
            layer.name: layer.metadata()
            | ({"scale_dtype": layer.grid.scale_dtype} if isinstance(layer, fmt.PackedLayer) else {})
            | {
                "role": layer.role,
                "shape": [layer.n, layer.k],
                "bytes": layer.nbytes,
                "bits_per_weight": 8 * layer.nbytes / (layer.n * layer.k),
            }
            for layer in layers
        },
        "float_matrices": {
            name: {"dtype": DTYPE_NAMES[spec.dtype], "shape": list(spec.shape), "bytes": spec.nbytes}
            for name, spec in floats.items()
            if len(spec.shape) >= 2 and name not in ignored
        },
        "ignored": sorted(ignored),
    }
