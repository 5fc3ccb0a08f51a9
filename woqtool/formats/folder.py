"""Writes a model folder for transformers: packed or float weights under their names on disk, and the small files."""

import codecs
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from woqtool.base.errors import InputError
from woqtool.base.progress import progress
from woqtool.base.text import parse_json, to_json
from woqtool.engines.torch.loading import require_fit
from woqtool.formats.packing import Packing
from woqtool.locations.model_files import CONFIG
from woqtool.quant.floats import FLOAT_TYPES, from_float32
from woqtool.sources.assets import Assets
from woqtool.sources.renaming import DiskNames
from woqtool.sources.site import Site
from woqtool.sources.structure import Structure
from woqtool.storage.checkpoint.format import ROUTERS, PackedLayer
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import TensorSpec, TensorWriter, as_bytes, encode_header, matrix_runs

SHARD_BYTES = 5_000_000_000


class Bundle(NamedTuple):
    """Tensors that stay in one shard. `pieces` yields (name, rows), with each tensor's rows in order."""

    specs: dict[str, TensorSpec]
    pieces: Callable[[], Iterable[tuple[str, NDArray[Any]]]]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())


class ModelFolder:
    def __init__(self, checkpoint: Checkpoint, packing: Packing | None, dtype: str) -> None:
        """Quantized layers that `packing` doesn't take become floats of `dtype`."""
        self._checkpoint, self._packing, self._dtype = checkpoint, packing, dtype
        self._files = checkpoint.files()
        self._structure = structure = Structure(Assets(self._files, str(checkpoint.path)))
        require_fit(checkpoint, structure)
        self._names = DiskNames(structure.model)
        self._packed = {layer.name for layer in packing.packed} if packing else set()
        self._weight = functools.lru_cache(1)(checkpoint.weight)
        self._on_disk: list[PackedLayer] = []
        self.bundles = [self._copied(name) for name in checkpoint.floats]
        for name in dict.fromkeys(structure.sites[layer].weight for layer in checkpoint.layers):
            self.bundles += self._quantized(name, structure.sites_of(name))

    def write(self, folder: Path) -> None:
        _write_shards(self.bundles, folder)
        files = {name: data.removeprefix(codecs.BOM_UTF8) for name, data in self._files.items()}
        files |= self._structure.assets.tokenizer_files()
        config = parse_json(files[CONFIG], CONFIG)
        if self._packing:
            config["quantization_config"] = self._packing.config(self._on_disk, self._unpacked_linears())
            if config["quantization_config"]["quant_method"] == "gptq":
                if unused := self._unused_modules():
                    config["quantization_config"]["dynamic"] = {f"-:{re.escape(name)}$": {} for name in unused}
                # The first GPTQ loaders read this file instead of the config.
                files["quantize_config.json"] = to_json(config["quantization_config"]).encode()
        else:
            name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[self._dtype]
            config |= {key: name for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
        for name, data in (files | {CONFIG: to_json(config).encode()}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def _unpacked_linears(self) -> list[str]:
        """Returns the float linears by their loaded names and their names on disk: loaders differ in which they use."""
        names = [
            name
            for name, module in self._structure.model.named_modules(remove_duplicate=False)
            if (isinstance(module, nn.Linear) or name.endswith(tuple(f".{leaf}" for leaf in ROUTERS)))
            and name not in self._packed
        ]
        on_disk = [self._names.renamed(f"{name}.weight").removesuffix(".weight") for name in names]
        return list(dict.fromkeys([*names, *on_disk, *self._unused_modules()]))

    def _unused_modules(self) -> list[str]:
        """Returns the modules that transformers ignores and other runtimes load, such as multi-token heads."""
        floats = self._checkpoint.floats
        names = [name for name in self._checkpoint.ignored if name in floats and len(floats[name].shape) >= 2]
        return [name.rpartition(".")[0] for name in names if "." in name]

    def _copied(self, name: str) -> Bundle:
        key = name if name in self._checkpoint.ignored else self._names.renamed(name)
        return Bundle({key: self._checkpoint.floats[name]}, lambda: [(key, self._checkpoint.read(name))])

    def _quantized(self, name: str, sites: Sequence[Site]) -> list[Bundle]:
        """Returns the bundles of the quantized tensor `name`, which is one weight or a stack of experts."""
        if sites[0].expert is None:
            parts = [(self._names.renamed(name), sites[0], slice(0, sites[0].n))]
        elif split := self._names.experts(name):
            parts = [(key, sites[expert], rows) for key, expert, rows in split]
        elif sites[0].name in self._packed:
            raise InputError(
                f"This format can't pack {name}, whose experts are stored as one tensor. Use --format dense."
            )
        else:
            key, shape = self._names.renamed(name), self._structure.shapes[name]
            return [self._floats(key, shape, [(site, slice(0, site.n)) for site in sites])]
        return [self._bundle(key, site, rows) for key, site, rows in parts]

    def _bundle(self, key: str, site: Site, rows: slice) -> Bundle:
        if site.name in self._packed:
            return self._pack(key.removesuffix(".weight"), site, rows)
        shape = (site.k, site.n) if site.transposed else (rows.stop - rows.start, site.k)
        return self._floats(key, shape, [(site, rows)])

    def _pack(self, module: str, site: Site, rows: slice) -> Bundle:
        packing = self._packing
        layer = replace(self._checkpoint.layers[site.name], name=module, n=rows.stop - rows.start)
        assert packing is not None
        self._on_disk += [layer, replace(layer, name=site.name)]  # The config needs the disk and loaded names.

        def pieces() -> list[tuple[str, NDArray[Any]]]:
            arrays = packing.encode(self._weight(site.name).rows(rows))
            return [(f"{module}.{leaf}", array) for leaf, array in arrays.items()]

        return Bundle({f"{module}.{leaf}": spec for leaf, spec in packing.specs(layer).items()}, pieces)

    def _floats(self, key: str, shape: tuple[int, ...], parts: Sequence[tuple[Site, slice]]) -> Bundle:
        def pieces() -> Iterator[tuple[str, NDArray[Any]]]:
            for site, rows in parts:
                weight = self._weight(site.name).rows(rows)
                for run in [slice(0, weight.n)] if site.transposed else matrix_runs(weight.n, weight.k):
                    values = weight.rows(run).dequantize()
                    if self._dtype == "fp16" and np.abs(values).max() > np.finfo(np.float16).max:
                        raise InputError(f"{site.name} has values too large for fp16. Use --dtype bf16.")
                    yield key, from_float32(values.T if site.transposed else values, self._dtype)

        return Bundle({key: TensorSpec(FLOAT_TYPES[self._dtype], shape)}, pieces)


def _write_shards(bundles: Sequence[Bundle], folder: Path) -> None:
    """Writes the tensors as transformers' safetensors shards, without ever holding one whole."""
    shards: list[list[Bundle]] = []
    room = 0
    for bundle in bundles:
        if bundle.nbytes > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(bundle)
        room -= bundle.nbytes
    total = sum(bundle.nbytes for bundle in bundles)
    places: dict[str, str] = {}
    with progress("Exporting", total) as advance:
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            specs = {key: spec for bundle in shard for key, spec in bundle.specs.items()}
            places |= dict.fromkeys(specs, name)
            header = encode_header(specs, {"format": "pt"})
            with (folder / name).open("wb") as file:
                writer = TensorWriter(file, specs, len(header))
                for bundle in shard:
                    for key, rows in bundle.pieces():
                        writer.append(key, as_bytes(rows))
                    advance(bundle.nbytes)
                writer.finish(header)
    if len(shards) > 1:
        index = to_json({"metadata": {"total_size": total}, "weight_map": places})
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
