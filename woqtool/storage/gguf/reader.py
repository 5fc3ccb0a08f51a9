"""Opens a GGUF, whole or split, local or on the Hub. Tensors are read on demand."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice_once, progress
from woqtool.base.text import parse_json
from woqtool.locations.model_files import ModelFiles
from woqtool.quant.floats import FLOAT_TYPES, to_float32
from woqtool.quant.gguf.types import FloatType
from woqtool.quant.layer import Layer
from woqtool.storage.checkpoint.format import IMPORTED, METADATA_KEY
from woqtool.storage.gguf import sampling
from woqtool.storage.gguf.header import (
    KNOWN_TYPES,
    MAX_HEADER_BYTES,
    TensorInfo,
    damaged,
    read_header,
    typed_key,
)
from woqtool.storage.gguf.tables import constants
from woqtool.storage.gguf.vocabulary import templates_in
from woqtool.storage.inventory import GGUF
from woqtool.storage.model_file import ModelFile, checksum_of
from woqtool.storage.safetensors import TensorSpec, matrix_runs

T = TypeVar("T")

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
ROLES = {"token_embd.weight": "embedding", "per_layer_token_embd.weight": "embedding", "output.weight": "head"}
# By the name of a tensor that newer converters merge: its two parts, and the key that gives the second part's rows.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}
MOST_SPARE_BLOCKS, MOST_SHARING_BLOCKS = 16, 1024


class GgufFile(ModelFile):
    """A GGUF, whose layers and floats have the file's own names. A stack of experts is one layer."""

    format = GGUF
    ignored = ()
    forces_bos = True

    def __init__(self, location: ModelFiles, name: str, label: str) -> None:
        self._location, self.label = location, label
        self.tensors: dict[str, TensorInfo] = {}
        self._homes: dict[str, str] = {}
        self.sizes: dict[str, int] = {}  # the size of each part, by its file name
        self.keys = self._add_part(name, label)
        for other in self._other_parts(name):
            self._add_part(other, f"{other} of {label}")
        self.architecture = self.key("general.architecture", str) or ""
        if not self.architecture or "token_embd.weight" not in self.tensors:
            kind = self.key("general.type", str)
            raise InputError(f"{label} is a GGUF of no language model{f' but of: {kind}' if kind else ''}. Give one.")
        self._split_merged()
        self.source = self.record.get("source") or {"imported": label}
        self.settings = self.record.get("settings", {})
        self.layers: dict[str, Layer] = {}
        self.floats: dict[str, TensorSpec] = {}
        for tensor in self.tensors.values():
            if isinstance(tensor.grid, FloatType):
                self.floats[tensor.name] = TensorSpec(FLOAT_TYPES[tensor.grid.dtype], tensor.shape)
            else:
                n, k, method = tensor.size // tensor.shape[-1], tensor.shape[-1], self.settings.get("method", IMPORTED)
                role = ROLES.get(tensor.name, "linear")
                self.layers[tensor.name] = Layer(tensor.name, n, k, tensor.grid, str(method), role)

    @property
    def file_bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def unrecorded_layers(self) -> int:
        return 0 if self.record else len(self.layers)

    def details(self) -> dict[str, Any]:
        source = self.record.get("source") or {"imported": str(self.keys.get("general.name", self.label))}
        labels = {kind.value: re.sub("^(MOSTLY|ALL)_", "", kind.name) for kind in constants.LlamaFileType}
        keys = {key: value for key, value in self.keys.items() if not isinstance(value, list) and key != METADATA_KEY}
        return {
            "source": {"class": self.architecture} | source,
            "has_checksums": bool(self.record),
            "files": list(self.sizes),
            "metadata": keys,
            "file_type": labels.get(keys.get("general.file_type")),
        }

    def key(self, name: str, kind: type[T]) -> T | None:
        return typed_key(self.keys, name, kind, self.label)

    @cached_property
    def record(self) -> dict[str, Any]:
        """The JSON in the key `woq`. llama-quantize copies it, so it is ignored if several matrices changed type."""
        with suppress(InputError):
            match record := parse_json(str(self.keys.get(METADATA_KEY)).encode(), ""):
                case {"source": dict(source), "settings": dict(), "tensors": dict(written)}:
                    kinds = {name: entry[0] for name, entry in written.items() if type(entry) is list and entry}
                    matrices = [tensor for tensor in self.tensors.values() if len(tensor.shape) > 1]
                    same = sum(kinds.get(tensor.name) == tensor.kind for tensor in matrices)
                    if same >= len(matrices) - 1 and isinstance(source.get("adapter", {}), dict):
                        return record
        return {}

    def sampling(self) -> dict[str, Any]:
        """Returns the file's sampling settings under the names that a generation config has for them."""
        found = {}
        for name, (source_key, _, default) in sampling.SETTINGS.items():
            if default is not None and (value := self.key(sampling.PREFIX + name, type(default))) is not None:
                found[source_key] = value
        return found

    def generation_config(self) -> dict[str, Any]:
        return sampling.generation_config(self.keys, self.label)

    def chat_files(self) -> dict[str, bytes]:
        named = [{"name": name, "template": text} for name, text in templates_in(self.keys, self.label).items()]
        return {"tokenizer_config.json": json.dumps({"chat_template": named}).encode()}

    @property
    def names(self) -> list[str]:
        first = Path(next(iter(self.sizes)))
        whole = Path(PART.sub("", first.name))
        return [whole.stem, self.label, whole.name, first.name, *filter(None, [self.key("general.name", str)])]

    def used_tensors(self) -> set[str]:
        """Returns the names of the tensors that llama.cpp computes the next token with.

        That leaves out the blocks that predict further tokens. It also leaves out the key and value weights that
        Gemma 4's published files keep for the layers that read an earlier layer's KV cache.
        """
        depth, spare, shared = (
            self.key(f"{self.architecture}.{key}", int) or 0
            for key in ("block_count", "nextn_predict_layers", "attention.shared_kv_layers")
        )
        unused = [f"blk.{depth - 1 - index}." for index in range(min(spare, MOST_SPARE_BLOCKS))]
        sharing = range(depth - min(shared, MOST_SHARING_BLOCKS), depth)
        unused += [f"blk.{index}.{module}." for index in sharing for module in ("attn_k", "attn_v", "attn_k_norm")]
        return {name for name in self.tensors if not name.startswith(tuple(unused))}

    def paths(self) -> dict[str, Path]:
        self._location.fetch(self.sizes)
        return {name: self._location.path(name) for name in self.sizes}

    def require_unchanged(self) -> None:
        for name in filter(self._location.is_local, self.sizes):
            self._location.require_unchanged(name)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.uint8]:
        """Returns consecutive rows as the file stores them, as [rows, bytes]. A vector is one row."""
        tensor = self.tensors[name]
        if tensor.kind not in KNOWN_TYPES:  # A tensor of an unknown type may not divide into rows.
            raise Unsupported(f"{tensor.kind}, the type of {name}")
        count = tensor.size // tensor.shape[-1]
        start, stop, _ = rows.indices(count)
        row_bytes = tensor.nbytes // count
        with self._location.open(self._homes[name]) as file:
            file.seek(tensor.offset + start * row_bytes)
            data = np.frombuffer(file.read((stop - start) * row_bytes), np.uint8)
        self.require_unchanged()
        return data.reshape(-1, row_bytes)

    def decode(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Returns consecutive rows, or a whole vector. Raises Unsupported for a type that the gguf package lacks."""
        tensor, data = self.tensors[name], self.read(name, rows)
        if name in self.floats:
            values = to_float32(data.view(self.floats[name].dtype))
        else:
            import gguf  # It is slow to import, and the native engine decodes only floats.

            try:
                with np.errstate(all="ignore"):
                    values = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.kind])
            except NotImplementedError:
                raise Unsupported(f"{tensor.kind}, the type of {name}") from None
        return np.array(values, np.float32).reshape((-1, tensor.shape[-1]) if len(tensor.shape) > 1 else -1)

    @cached_property
    def checksums(self) -> dict[str, str]:
        sums = {}
        self.paths()
        with progress(f"Reading {self.label}", self.file_bytes) as advance:
            for name, tensor in self.tensors.items():
                with self._location.open(self._homes[name]) as file:
                    sums[name] = checksum_of(file, tensor.offset, tensor.nbytes, advance)
        self.require_unchanged()
        return sums

    @cached_property
    def digest(self) -> str:
        total = xxhash.xxh3_128(repr(self.checksums).encode())
        for name, size in self.sizes.items():  # each part's header, byte for byte
            offsets = [tensor.offset for tensor in self.tensors.values() if self._homes[tensor.name] == name]
            with self._location.open(name) as file:
                total.update(file.read(min([*offsets, size, MAX_HEADER_BYTES])))
        self.require_unchanged()
        return total.hexdigest()

    def changed_tensors(self) -> list[str]:
        if not self.record:
            return []
        found = {name: [tensor.kind, self.checksums[name]] for name, tensor in self.tensors.items()}
        return [name for name in found | self.record["tensors"] if found.get(name) != self.record["tensors"].get(name)]

    def damaged_tensors(self) -> list[str]:
        """In a file without woq's checksums, only a value that is not finite shows damage."""
        if self.record:
            return self.changed_tensors()
        damaged = []
        self.paths()
        with progress("Verifying", self.file_bytes) as advance:
            for name, tensor in self.tensors.items():
                runs = matrix_runs(tensor.size // tensor.shape[-1], tensor.shape[-1])
                try:
                    if not all(np.isfinite(self.decode(name, rows)).all() for rows in runs):
                        damaged.append(name)
                except Unsupported:
                    notice_once(f"woq can't decode {tensor.kind}, so the tensors of that type are not checked.")
                advance(tensor.nbytes)
        return damaged

    def _add_part(self, name: str, label: str) -> dict[str, Any]:
        with self._location.open(name) as file:
            keys, tensors, self.sizes[name] = read_header(file, label)
        for tensor in tensors:
            if tensor.name in self.tensors:
                raise damaged(label, f"it has the tensor {tensor.name} twice")
            self.tensors[tensor.name], self._homes[tensor.name] = tensor, name
        return keys

    def _split_merged(self) -> None:
        for name, whole in list(self.tensors.items()):
            block, _, module = name.removesuffix(".weight").rpartition(".")
            if module not in MERGED or len(whole.shape) != 2:
                continue
            first, second, key = MERGED[module]
            (n, k), last = whole.shape, self.key(f"{self.architecture}.{key}", int) or 0
            names, row_bytes = (f"{block}.{first}.weight", f"{block}.{second}.weight"), whole.nbytes // n
            if 0 < last < n and not any(other in self.tensors for other in names):
                del self.tensors[name]
                for part, start, rows in zip(names, (0, n - last), (n - last, last), strict=True):
                    offset, self._homes[part] = whole.offset + start * row_bytes, self._homes[name]
                    self.tensors[part] = TensorInfo(part, whole.kind, (rows, k), offset, rows * row_bytes)

    def _other_parts(self, name: str) -> Iterator[str]:
        count = self.key("split.count", int) or 1
        if count > 1 and not name.lower().endswith(f"-00001-of-{count:05}.gguf"):
            raise InputError(f"{self.label} is one of {count} parts. Give the first, NAME-00001-of-{count:05}.gguf.")
        for number in range(2, count + 1):
            if (other := PART.sub(f"-{number:05}-of-{count:05}", name)) not in self._location.names:
                raise InputError(f"{self.label} lacks its part {other}. Download that beside it.")
            yield other
