"""A float model, read tensor by tensor and row by row, under the names of the loaded model."""

import codecs
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.checkpoint.container import Extent, TensorSpec, as_bytes, read_header, row_runs
from woqtool.checkpoint.reader import Checkpoint
from woqtool.errors import InputError
from woqtool.models import location as locations
from woqtool.models.assets import Assets
from woqtool.models.renaming import Conversion, resolve_names
from woqtool.models.structure import Site, Structure
from woqtool.models.tensors import to_numpy, to_torch
from woqtool.models.torch_file import read_torch_file
from woqtool.progress import progress
from woqtool.quant.floats import FLOAT_NAMES

# Masks and tables that old versions of transformers saved, and that today's compute afresh.
STALE_BUFFER = re.compile(r"(attn|attention)\.(masked_bias|bias|causal_mask)$|\.inv_freq$|\.position_ids$")


class SourceModel:
    """Opening one reads its small files and the headers of the rest. Weights are downloaded at first use."""

    def __init__(self, location: locations.Location) -> None:
        self.location = location
        self.label = location.label
        self.assets = Assets(self._small_files(), self.label)
        self._stored: dict[str, tuple[str, Extent]] = {}
        self._file_sizes: dict[str, int] = {}
        self._paths: dict[str, Path] = {}
        self._read_headers()
        self._latest_expert: tuple[Site, NDArray[Any]] | None = None
        self.structure = Structure(self.assets)

        origins, unused = resolve_names(self.structure.model, self._stored)
        self.stale = [key for key in unused if STALE_BUFFER.search(key)]
        self.ignored = [key for key in unused if key not in self.stale]
        self._origins: dict[str, str | Conversion] = {key: key for key in self.ignored}
        self._tied_copies: dict[str, tuple[str, str | Conversion]] = {}
        for name, stored_name in self.structure.stored_name.items():
            if name in origins:
                if name == stored_name or stored_name not in origins:
                    self._origins[stored_name] = origins[name]
                else:
                    self._tied_copies[name] = (stored_name, origins[name])
        order = [*dict.fromkeys(self.structure.stored_name.values()), *self.ignored]
        self.specs = {name: self._spec(name) for name in order if name in self._origins}
        self._check_against_config()

    def download(self) -> Mapping[str, Path]:
        self._paths = self._paths or self.location.fetch(self._file_sizes)
        return self._paths

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    def read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        return self._read(name, self._origins[name], rows)

    def chunks(self, name: str) -> Iterator[NDArray[Any]]:
        """A tensor in runs of rows, each a multiple of 32 but the last. A stack comes an expert at a time."""
        origin, sites = self._origins[name], self.structure.sites_of(name)
        if sites and sites[0].expert is not None:
            yield from (self.matrix(site)[None] for site in sites)
        elif isinstance(origin, Conversion) or self._stored[origin][1].strides or not self.specs[name].shape:
            yield self.read(name)
        else:
            yield from (self.read(name, rows) for rows in row_runs(self.specs[name]))

    def matrix(self, site: Site, rows: slice | None = None) -> NDArray[Any]:
        """As [n, k], whichever way it is stored."""
        if site.expert is not None:
            if self._latest_expert is None or self._latest_expert[0] != site:
                self._latest_expert = (site, self._read_expert(site.weight, site.expert))
            return self._latest_expert[1][rows or ...]
        return self.read(site.weight).T[rows or ...] if site.transposed else self.read(site.weight, rows)

    def check_ties(self) -> None:
        """A file may hold both halves of a tied pair. If they differ, the config is wrong about them."""
        for name, (stored_name, origin) in self._tied_copies.items():
            for rows in row_runs(self.specs[stored_name]):
                if (
                    as_bytes(self._read(name, origin, rows)).tobytes()
                    != as_bytes(self.read(stored_name, rows)).tobytes()
                ):
                    raise InputError(
                        f"The config of {self.label} ties {name} to {stored_name}, but their weights differ. "
                        "Set tie_word_embeddings to false in its config.json."
                    )

    def fingerprint(self, checksums: Mapping[str, str] | None = None) -> str:
        """Of the weights, the config and the tokenizer, however they are saved. Checkpoints store this, so its
        definition can't change. `checksums` saves reading the weights again."""
        total = xxhash.xxh3_128()
        for name, checksum in sorted((checksums or self._checksums).items()):
            total.update(f"{name} {self.specs[name]} {checksum}\n".encode())
        files = self.assets.files
        vocabulary = ["tokenizer.json"] if "tokenizer.json" in files else locations.VOCABULARY_FILES
        for name in locations.matching(files, [locations.CONFIG, "tokenizer_config.json", *vocabulary]):
            text = files[name].removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").strip()
            total.update(f"{name} {xxhash.xxh3_64_hexdigest(text)}\n".encode())
        return total.hexdigest()

    @cached_property
    def _checksums(self) -> dict[str, str]:
        checksums = {}
        self.download()
        self.check_ties()
        with progress(f"Reading {self.label}", self.nbytes) as advance:
            for name in self.specs:
                checksum = xxhash.xxh3_64()
                for chunk in self.chunks(name):
                    checksum.update(as_bytes(chunk))
                    advance(chunk.nbytes)
                checksums[name] = checksum.hexdigest()
        return checksums

    def _small_files(self) -> Mapping[str, bytes]:
        return self.location.small_files()

    def _read_headers(self) -> None:
        for file_name in self.location.weight_files():
            self._read_header(file_name)

    def _read_expert(self, name: str, expert: int) -> NDArray[Any]:
        origin = self._origins[name]
        if isinstance(origin, Conversion) and (alone := origin.of_expert(expert)).inputs:
            values = self._read(name, alone, None)
        else:
            values = self.read(name, slice(expert, expert + 1))
        if values.shape != (1, *self.specs[name].shape[1:]):
            raise InputError(f"Expert {expert} of {name} in {self.label} is missing, or doesn't fit its config.")
        return values[0]

    def _read_header(self, file_name: str) -> None:
        label = f"{file_name} of {self.label}"
        with self.location.open(file_name) as file:
            self._file_sizes[file_name] = file.seek(0, 2)
            extents = (
                read_header(file, label)[0] if file_name.endswith(".safetensors") else read_torch_file(file, label)
            )
        self._stored.update({key: (file_name, extent) for key, extent in extents.items()})

    def _read(self, name: str, origin: str | Conversion, rows: slice | None) -> NDArray[Any]:
        if isinstance(origin, Conversion):
            converted = origin.run(self.structure.model, lambda key: to_torch(self._read(key, key, None)))
            return to_numpy(converted[name])[rows or ...]
        file_name, extent = self._stored[origin]
        self.download()
        return extent.read(self._paths[file_name], rows)

    def _spec(self, name: str) -> TensorSpec:
        origin = self._origins[name]
        if isinstance(origin, Conversion):
            return TensorSpec(self._stored[origin.inputs[0][0]][1].spec.dtype, self.structure.shapes[name])
        return self._stored[origin][1].spec

    def _check_against_config(self) -> None:
        for site in self.structure.sites.values():
            spec = self.specs.get(site.weight)
            packed = spec is None and any(key.endswith((".qweight", ".weight_packed")) for key in self.ignored)
            if packed or (spec and spec.dtype not in (*FLOAT_NAMES, np.float64)):
                raise InputError(f"{self.label} is already quantized. Give the float model that it was made from.")
        if missing := [name for name in self.structure.parameters if name not in self.specs]:
            raise InputError(
                f"{self.label} lacks {len(missing)} of the tensors that its config calls for, such as {missing[0]}. "
                "Check that config.json belongs to these weights."
            )
        patterns = {re.sub(r"\d+", "0", name) for name in self.structure.shapes}
        declared = self.structure.model._keys_to_ignore_on_load_unexpected or ()
        spare = getattr(self.assets.text_config, "num_nextn_predict_layers", 0)
        for key in () if spare else self.ignored:
            if re.sub(r"\d+", "0", key) in patterns and not any(re.search(rule, key) for rule in declared):
                raise InputError(
                    f"{self.label} has {key}, which is beyond the layers that its config calls for. "
                    "Check that config.json belongs to these weights."
                )
        for name, shape in self.structure.shapes.items():
            if name in self.specs and self.specs[name].shape != shape:
                raise InputError(
                    f"{name} of {self.label} is {list(self.specs[name].shape)}, and its config calls for "
                    f"{list(shape)}. Check that config.json belongs to these weights."
                )


def open_source_of(checkpoint: Checkpoint, source: str | Path | None) -> SourceModel:
    """The float model that a checkpoint was made from: `source`, or else the one that it names."""
    model = SourceModel(locations.locate_source(checkpoint, source))
    require_source(checkpoint, model)
    return model


def require_source(checkpoint: Checkpoint, model: SourceModel) -> None:
    """Of an imported checkpoint's source, only the shapes are known."""
    if "imported" not in checkpoint.source:
        checkpoint.require_source(model.fingerprint(), model.label)
    for name, layer in checkpoint.layers.items():
        site = model.structure.sites.get(name)
        if site is None or (site.n, site.k) != (layer.n, layer.k):
            raise InputError(f"{model.label} has no {name} like that of {checkpoint.path}. Give the right --source.")
