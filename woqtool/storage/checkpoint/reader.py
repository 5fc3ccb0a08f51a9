"""Opens a checkpoint. The header is validated at once, and each tensor's checksum when it is read."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.advice import gguf_refusal, how_to_make_checkpoint
from woqtool.base.errors import InputError
from woqtool.base.files import Watch
from woqtool.base.progress import progress
from woqtool.base.text import parse_json
from woqtool.locations.limits import FILE_NAME, MAX_FILE_BYTES
from woqtool.quant.floats import FLOAT_NAMES
from woqtool.quant.packing import unpack
from woqtool.quant.scheme import BITS, GROUP_UNIT, SCHEMES, Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.contents import Contents
from woqtool.storage.inventory import CHECKPOINT
from woqtool.storage.model_file import ModelFile, checksum_of
from woqtool.storage.safetensors import Extent, as_bytes, is_count, read_header
from woqtool.tokenization.embedded import PUBLISHED, EmbeddedTokenizer

DEFAULT_PATH = "packed.safetensors"
CHECKSUM = re.compile(r"[0-9a-f]{16}")


class Checkpoint(ModelFile):
    format = CHECKPOINT
    layers: Mapping[str, fmt.PackedLayer]

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.label = str(self.path)
        if not self.path.is_file():
            raise _no_checkpoint(self.path)
        self._file = self.path.absolute()  # the working folder may change
        self._watch = Watch([self._file])
        self._file_bytes = self._file.stat().st_size
        with self._file.open("rb") as file:
            self.extents, header_metadata = read_header(file, str(path))
        metadata = self._parse_metadata(header_metadata)
        self.has_header_checksum = fmt.HEADER_CHECKSUM in metadata
        self.format_version: int = metadata["format_version"]
        self.source = metadata["source"]
        self.settings = metadata["settings"]
        self.checksums: dict[str, str] = metadata["checksums"]
        self.ignored = metadata.get("ignored", [])
        self.solved: dict[str, Any] = metadata.get("solved", {})
        if unmatched := self.extents.keys() ^ self.checksums.keys():
            raise self._damaged(f"{min(unmatched)} has no checksum, or is missing")

        layers = [self._parse_layer(name, metadata) for name in metadata["layers"]]
        layers.sort(key=lambda layer: self.extents[layer.name + fmt.PACKED].offset)  # the model's order
        self.layers = {layer.name: layer for layer in layers}
        quantized = {name for layer in layers for name in layer.tensors()}
        blobs = {name for name in self.extents if name.startswith((fmt.FILES, fmt.RESOLVED))}
        for name in sorted(blobs):
            self._check_blob(name)
        others = quantized | blobs
        self.floats = {name: extent.spec for name, extent in self.extents.items() if name not in others}
        self._check_header(metadata)  # This comes last, since the other checks give more specific errors.

    @property
    def file_bytes(self) -> int:
        return self._file_bytes

    @property
    def source_name(self) -> str:
        return fmt.source_name(self.source)

    @property
    def digest(self) -> str:
        """The digest is built from the header's checksums, so no tensor is read."""
        described = [(name, str(extent.spec), self.checksums[name]) for name, extent in sorted(self.extents.items())]
        parts: list[object] = [described, sorted(map(_as_digested, self.layers.values()))]
        if self.ignored:
            parts.append(sorted(self.ignored))
        return xxhash.xxh3_128_hexdigest(repr(tuple(parts)).encode())

    @property
    def identity(self) -> str:
        parts = [self.digest, self.settings, self.solved, "imported" in self.source, self.has_header_checksum]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    @property
    def is_foreign(self) -> bool:
        """Whether another program quantized the file: it was imported, or no linear has its settings' method or rtn."""
        methods = {layer.method for layer in self.layers.values() if layer.role == "linear"}
        return "imported" in self.source or (bool(methods) and not methods & {"rtn", self.settings.get("method")})

    @cached_property
    def judged_layers(self) -> list[fmt.PackedLayer]:
        """The layers as the audit sees them: in another program's file, every method is renamed to IMPORTED."""
        layers = list(self.layers.values())
        return [replace(layer, method=fmt.IMPORTED) for layer in layers] if self.is_foreign else layers

    @property
    def unrecorded_layers(self) -> int:
        return sum(layer.method != "rtn" and layer.name not in self.solved for layer in self.judged_layers)

    @property
    def contents(self) -> Contents:
        return Contents(list(self.layers.values()), self.used_floats, cache(self.resolved))

    def paths(self) -> dict[str, Path]:
        return {self.path.name: self.path}

    @property
    def names(self) -> list[str]:
        return [self.source_name, str(self.path), self.path.name, self.path.stem]

    def generation_config(self) -> dict[str, Any]:
        return self.json_file(fmt.FILES + "generation_config.json")

    def chat_files(self) -> dict[str, bytes]:
        return {name: self.read(fmt.FILES + name).tobytes() for name in self.file_names() if name != PUBLISHED}

    def details(self) -> dict[str, Any]:
        return {"format_version": self.format_version, "files": self.file_names(), "has_checksums": True}

    def read(self, name: str) -> NDArray[Any]:
        with self._file.open("rb") as file:
            array = self.extents[name].read(file)
        if xxhash.xxh3_64_hexdigest(as_bytes(array)) != self.checksums[name]:
            self._watch.require_unchanged()
            raise self._damaged(f"{name} fails its checksum")
        return array

    def weight(self, name: str) -> QuantizedWeight:
        layer = self.layers[name]
        if self.read(name + fmt.SHAPE).tolist() != [layer.n, layer.k]:
            raise self._damaged(f"{name + fmt.SHAPE} disagrees with the header")
        zeros = None
        if not layer.grid.symmetric:
            zeros = np.ascontiguousarray(unpack(self.read(name + fmt.ZERO_POINT).T, layer.grid.bits, layer.n).T)
        order = self.read(name + fmt.INPUT_ORDER) if layer.permuted else None
        if order is not None and not np.array_equal(np.sort(order), np.arange(layer.k)):
            raise self._damaged(f"{name + fmt.INPUT_ORDER} is no permutation")
        packed, scales = self.read(name + fmt.PACKED), self.read(name + fmt.SCALE)
        return QuantizedWeight(layer.grid, layer.k, packed, scales, zeros, order)

    def file_names(self, prefix: str = fmt.FILES) -> list[str]:
        return [name.removeprefix(prefix) for name in self.extents if name.startswith(prefix)]

    def files(self, prefix: str = fmt.FILES) -> dict[str, bytes]:
        return {name: self.read(prefix + name).tobytes() for name in self.file_names(prefix)}

    def json_file(self, name: str) -> dict[str, Any]:
        """Returns the embedded JSON object with that tensor name. It is empty if there is no such file."""
        return parse_json(self.read(name).tobytes(), f"{name} of {self.path}") if name in self.extents else {}

    def tokenizer(self) -> EmbeddedTokenizer:
        return EmbeddedTokenizer(str(self.path), self.files(), self.files(fmt.RESOLVED), self.has_rebuilt_tokenizer)

    @property
    def has_rebuilt_tokenizer(self) -> bool:
        """Files from before the header had a checksum hold the tokenizer as transformers rebuilt it."""
        has_both = {fmt.RESOLVED_TOKENIZER, fmt.FILES + PUBLISHED} <= self.extents.keys()
        return has_both and not self.has_header_checksum

    def resolved(self, name: str) -> dict[str, Any]:
        """Returns config.json or tokenizer.json as transformers resolved it. It is empty if there is none."""
        if name == PUBLISHED and self.has_rebuilt_tokenizer:
            return json.loads(self.tokenizer().backend.to_str())
        return self.json_file(fmt.RESOLVED + name)

    def changed_tensors(self) -> list[str]:
        with self._file.open("rb") as file, progress("Verifying", self.file_bytes) as advance:
            found = {name: checksum_of(file, x.offset, x.nbytes, advance) for name, x in self.extents.items()}
        if found != self.checksums:
            self.require_unchanged()
        return [name for name in found if found[name] != self.checksums[name]]

    def require_unchanged(self) -> None:
        self._watch.require_unchanged()

    def require_recorded_scale_type(self) -> None:
        """Detects scales whose type tag was swapped between bf16 and fp16, even in a header that has no checksum."""
        recorded = self.settings.get("scale_dtype")
        for name, layer in self.layers.items():
            if recorded not in (None, layer.grid.scale_dtype):
                raise self._damaged(f"{name + fmt.SCALE} is {layer.grid.scale_dtype}, and was written as {recorded}")

    def _parse_metadata(self, header_metadata: dict[str, Any]) -> dict[str, Any]:
        if fmt.METADATA_KEY not in header_metadata:
            raise InputError(
                f"{self.path} is a safetensors file, but not a woq checkpoint. "
                f"If it is part of a model, {how_to_make_checkpoint(self.path.parent)} makes one of that."
            )
        try:
            metadata = json.loads(header_metadata[fmt.METADATA_KEY])
        except (ValueError, TypeError, RecursionError) as error:
            raise self._damaged("its metadata is not JSON") from error
        match metadata:
            case {"format_version": int(version)} if version > fmt.FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this woq reads up to {fmt.FORMAT_VERSION}. "
                    "Upgrade woq."
                )
            case {"format_version": 1 | 2, "layers": {}, "source": {}, "settings": {}, "checksums": {}}:
                ignored, adapter = metadata.get("ignored", []), metadata["source"].get("adapter", {})
                maps = [adapter, *(metadata.get(key, {}) for key in ("shapes", "roles", "solved"))]
                are_names = isinstance(ignored, list) and all(isinstance(name, str) for name in ignored)
                if are_names and all(isinstance(value, dict) for value in maps):
                    return metadata
        raise self._damaged("its metadata lacks a key, or has one of the wrong type")

    def _check_header(self, metadata: dict[str, Any]) -> None:
        """Older files have no header checksum. The checksum is found by its form, since its key may be damaged too."""
        tensors = {name: extent.spec for name, extent in self.extents.items()}
        stored = [value for value in metadata.values() if isinstance(value, str) and CHECKSUM.fullmatch(value)]
        if (stored or self.has_header_checksum) and stored != [fmt.header_checksum(tensors, metadata)]:
            raise self._damaged("its header, with the tensors' names, types and shapes, fails its checksum")

    def _parse_layer(self, name: str, metadata: dict[str, Any]) -> fmt.PackedLayer:
        scale = self._extent(name + fmt.SCALE).spec
        # The header repeats each weight_shape, so that a summary need read nothing else.
        shape = metadata.get("shapes", {}).get(name)
        if shape is None and self._extent(name + fmt.SHAPE).spec.shape == (2,):
            shape = self.read(name + fmt.SHAPE).tolist()
        match metadata["layers"][name], shape, metadata.get("roles", {}).get(name, "linear"):
            case (
                {"bits": int(bits), "group_size": int(group), "scheme": str(scheme), "method": str(method)},
                [int(n), int(k)],
                "linear" | "head" | "embedding" as role,
            ) if (
                bits in BITS
                and scheme in SCHEMES
                and all(is_count(value) and 0 < value <= 2**30 for value in (n, k, group))
                and (group % GROUP_UNIT == 0 or group == k)
                and scale.dtype in FLOAT_NAMES
            ):
                sym_range = str(self.settings.get("sym_range", "full"))
                grid = Scheme(bits, group, scheme == "sym", FLOAT_NAMES[scale.dtype], sym_range)
                permuted = metadata["format_version"] > 1 and metadata["layers"][name].get("permuted") is True
                layer = fmt.PackedLayer(name, n, k, grid, method, role, permuted)
            case _:
                raise self._damaged(f"the settings of {name} are not valid")
        for tensor, spec in layer.tensors().items():
            if self._extent(tensor).spec != spec:
                raise self._damaged(f"{tensor} is {self.extents[tensor].spec}, where its layer needs {spec}")
        if layer.grid.symmetric and name + fmt.ZERO_POINT in self.extents:
            raise self._damaged(f"{name} is symmetric, yet has zero points")
        return layer

    def _extent(self, name: str) -> Extent:
        if name not in self.extents:
            raise self._damaged(f"{name} is missing")
        return self.extents[name]

    def _check_blob(self, name: str) -> None:
        spec = self.extents[name].spec
        file_name = name.split(".", 2)[2]
        if not FILE_NAME.fullmatch(file_name):
            raise InputError(f"{self.path} embeds a file with the unsafe name {file_name!r}. Do not trust it.")
        if spec.dtype != np.uint8 or len(spec.shape) != 1 or spec.nbytes > MAX_FILE_BYTES:
            raise self._damaged(f"{name} is {spec}, not a file of at most {MAX_FILE_BYTES:,} bytes")


def _as_digested(layer: fmt.PackedLayer) -> str:
    """Stored reports name a checkpoint by its digest, so this text must never change."""
    grid = layer.grid
    return (
        f"Layer(name={layer.name!r}, n={layer.n}, k={layer.k}, scheme=Scheme(bits={grid.bits}, "
        f"group_size={grid.group_size}, symmetric={grid.symmetric}, scale_dtype={grid.scale_dtype!r}), "
        f"method={layer.method!r}, role={layer.role!r}, permuted={layer.permuted})"
    )


def _no_checkpoint(path: Path) -> InputError:
    if path.is_dir() and any(path.glob("*config.json")):
        return InputError(f"{path} is a model's folder. Make a checkpoint of it with {how_to_make_checkpoint(path)}.")
    if path.is_dir() and any(path.glob("*.gguf")):
        return gguf_refusal(str(path))
    state = "is not a file" if path.exists() else "does not exist"
    return InputError(
        f"{path} {state}. Give a checkpoint's path, or make one with `woq quantize MODEL`, "
        "or from a GPTQ, AWQ or compressed-tensors model with `woq import MODEL`."
    )
