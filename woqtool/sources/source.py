"""A float model, read tensor by tensor and row by row, under the names of the loaded model.

A model that is laid out as Llama is opens without torch: a child process resolves its config and tokenizer, and its
row in families/table.py gives its structure. Any other model opens through transformers' own modules.
"""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.advice import quantized_refusal
from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice, notice_once, progress
from woqtool.base.text import parse_json, to_json
from woqtool.locations.model_files import CONFIG, VOCABULARY_FILES, ModelFiles, matching
from woqtool.quant.floats import FLOAT_NAMES, contiguous, to_float32
from woqtool.quant.grid import Floats, Rows
from woqtool.sources.assets import Assets
from woqtool.sources.bitsandbytes import decode_bitsandbytes
from woqtool.sources.fp8 import decode_fp8, has_fp8
from woqtool.sources.mxfp4 import decode_mxfp4
from woqtool.sources.resolver import ChildAssets
from woqtool.sources.site import Site
from woqtool.sources.stored import LazyTensor, Tensors, WeightFiles
from woqtool.sources.structure import LlamaStructure, Structure, has_llama_layout
from woqtool.storage.safetensors import as_bytes, row_runs

# Masks and tables that old versions of transformers saved, and that current versions compute when they load a model.
STALE_BUFFER = re.compile(r"(attn|attention)\.(masked_bias|bias|causal_mask)$|\.inv_freq$|\.position_ids$")
SAMPLED_ROWS = 8


class SourceModel:
    """Opening a model reads its small files and the headers of its weight files. The weights are downloaded at first
    use, or at once if there is an adapter to merge."""

    assets: Assets
    structure: Structure

    def __init__(self, location: ModelFiles) -> None:
        self.location = location
        self.label = location.label
        self._latest_expert: tuple[Site, NDArray[Any]] | None = None
        self._base: tuple[dict[str, LazyTensor], str] | None = None  # unmerged tensors, and the adapter's digest
        self._unchecked_copies: dict[str, LazyTensor] = {}
        files, self._declared = location.undeclared()
        self._set_files(files)
        self.weight_files = WeightFiles(location, self._weight_file_names())
        loaded, unused = self.structure.rename(self._decode(self.weight_files.tensors))
        self.stale = [key for key in unused if STALE_BUFFER.search(key)]
        self._unused = {key: tensor for key, tensor in unused.items() if key not in self.stale}
        self.ignored = list(self._unused)
        self._arrange(loaded)
        if location.has_adapter:
            self._merge_adapter()

    def download(self) -> None:
        """Fetches the weights, and finishes comparing the tied pairs that were only sampled on the Hub."""
        self.weight_files.download()
        copies, self._unchecked_copies = self._unchecked_copies, {}
        if differing := self._differing(copies):
            raise InputError(
                f"{differing} of {self.label} turns out not to be tied, though its config says so. "
                "Run the same command again: now that the weights are here, woq will see that from the start."
            )

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    def read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        self.download()
        return self.tensors[name].read(rows)

    def chunks(self, name: str) -> Iterator[NDArray[Any]]:
        """Yields a tensor in runs of rows, each a multiple of 32 but the last, or a stack one expert at a time."""
        self.download()
        tensor = self.tensors[name]
        return self._chunks(name, tensor) if self._base else self._hashed_chunks(name, tensor)

    def matrix(self, site: Site, rows: slice | None = None) -> NDArray[Any]:
        """Returns rows of a site's weight as [n, k], whichever way the weight is stored."""
        if site.expert is not None:
            if self._latest_expert is None or self._latest_expert[0] != site:
                self.download()
                self._latest_expert = (site, self._expert(site.weight, self.tensors[site.weight], site.expert))
            values = self._latest_expert[1][0]
            return (values.T if site.transposed else values)[rows or ...]
        return self.read(site.weight).T[rows or ...] if site.transposed else self.read(site.weight, rows)

    def site(self, module: str) -> Site:
        """Returns a module's site, also for a module that is not among the model's sites, such as an unused one."""
        if site := self.structure.sites.get(module):
            return site
        stack, _, number = module.rpartition(".")
        is_expert = stack in self.specs
        n, k = self.specs[stack if is_expert else f"{module}.weight"].shape[-2:]
        return Site(module, n, k, "linear", transposed=False, tied=(), expert=int(number) if is_expert else None)

    def module_rows(self, module: str, rows: Rows) -> Floats:
        """Returns rows of a module's weight as [n, k] in fp32, also for a module that woq never quantizes."""
        read = partial(self.matrix, self.site(module))
        return to_float32(contiguous(read(rows) if isinstance(rows, slice) else read()[rows]))

    def fingerprint(self, known: Mapping[str, str] | None = None) -> str:
        """Returns a digest of the weights, the config and the tokenizer that doesn't depend on how they are saved.

        Checkpoints store it, so its definition can't change. Only tensors whose checksums are neither `known` nor left
        by `chunks` are read. The last bits of a merge may depend on the CPU, so an adapter and its base are digested
        unmerged."""
        total = xxhash.xxh3_128()
        tensors = self.tensors
        if self._base is not None:
            (tensors, adapter), known = self._base, None
            total.update(f"adapter {adapter}\n".encode())
        self._checksums.update(known or {})
        self._hash_unread(tensors)
        for name, checksum in sorted(self._checksums.items()):
            total.update(f"{name} {tensors[name].spec} {checksum}\n".encode())
        files = self.assets.files
        vocabulary = ["tokenizer.json"] if "tokenizer.json" in files else VOCABULARY_FILES
        for name in matching(files, [CONFIG, "tokenizer_config.json", *vocabulary]):
            text = files[name].removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").strip()
            total.update(f"{name} {xxhash.xxh3_64_hexdigest(text)}\n".encode())
        return total.hexdigest()

    @cached_property
    def _checksums(self) -> dict[str, str]:
        """The checksum of each tensor that has been read whole, as it is before any adapter is merged."""
        return {}

    def _hash_unread(self, tensors: Mapping[str, LazyTensor]) -> None:
        if not (unread := {name: tensor for name, tensor in tensors.items() if name not in self._checksums}):
            return
        self.download()
        with progress(f"Reading {self.label}", sum(tensor.spec.nbytes for tensor in unread.values())) as advance:
            for name, tensor in unread.items():
                for chunk in self._hashed_chunks(name, tensor):
                    advance(chunk.nbytes)

    def _hashed_chunks(self, name: str, tensor: LazyTensor) -> Iterator[NDArray[Any]]:
        checksum = xxhash.xxh3_64()
        for chunk in self._chunks(name, tensor):
            checksum.update(as_bytes(chunk))
            yield chunk
        self._checksums[name] = checksum.hexdigest()

    def _weight_file_names(self) -> list[str]:
        if self._declared and not self.location.has_weights:
            raise quantized_refusal(self.label, self._declared)
        return self.location.weight_files

    def _decode(self, stored: Tensors) -> Tensors:
        """Returns the tensors that the float model would have on disk, decoding FP8, MXFP4 and bitsandbytes."""
        if has_fp8(stored):
            notice_once(f"{self.label} is stored in FP8. Its decoded weights stand for the float model.")
            return decode_fp8(stored, self._declared, self.label)
        if self._declared.get("quant_method") == "mxfp4":
            notice_once(f"The experts of {self.label} are stored in MXFP4. Decoded, they stand for the float model's.")
            return decode_mxfp4(stored, self.label)
        if "load_in_8bit" in self._declared or self._declared.get("quant_method") == "bitsandbytes":
            notice_once(
                f"{self.label} was quantized by bitsandbytes. It is decoded, but its errors and woq's add up, and "
                "fidelity sees only woq's. The float model that it was made from would give a better checkpoint."
            )
            return decode_bitsandbytes(stored, self.label)
        if self._declared:
            is_plain = all(tensor.spec.dtype in FLOAT_NAMES and "scale" not in key for key, tensor in stored.items())
            # FP8 models are often converted to wider floats with their config left as it was.
            is_leftover = self._declared.get("quant_method", "fp8") == "fp8" and "bits" not in self._declared
            if not is_plain or not is_leftover:
                raise quantized_refusal(self.label, self._declared)
            notice_once(f"The config of {self.label} says that it is quantized, yet its weights are plain floats.")
        return stored

    def _change_config(self, **changes: Any) -> None:
        """Sets these keys in the config, and in its `text_config` if it has one."""
        config = parse_json(self.assets.files[CONFIG], CONFIG)
        for owner in (config, config.get("text_config")):
            if isinstance(owner, dict):
                owner.update(changes)
        self._set_files({**self.assets.files, CONFIG: to_json(config).encode()})

    def _set_files(self, files: Mapping[str, bytes]) -> None:
        config = parse_json(files[CONFIG], CONFIG)
        # An adapter and most quantized models need torch anyway. `auto_map` gives a notice, which a child can't print.
        is_special = self.location.has_adapter or self._declared or "auto_map" in config
        if has_llama_layout(config) and not is_special:
            with suppress(Unsupported):
                self.assets = ChildAssets(files, self.label)
                self.structure = LlamaStructure(self.assets)
                return
        self.assets = Assets(files, self.label)
        self.structure = Structure(self.assets)

    def _arrange(self, loaded: Tensors, announce: bool = True) -> None:
        """Sets `tensors`, with each tied pair once. As in transformers, a head with values of its own is untied."""
        copies = self._choose(loaded)
        if (differing := self._differing(copies)) and getattr(self.assets.config, "tie_word_embeddings", False):
            if announce:
                notice(f"The config of {self.label} ties {differing}, which has weights of its own. Those are used.")
            stored_name = self.structure.stored_name
            every = {name: loaded.get(name) or self.tensors.get(kept) for name, kept in stored_name.items()}
            self._change_config(tie_word_embeddings=False)
            copies = self._choose({name: tensor for name, tensor in every.items() if tensor})
            differing = self._differing(copies)
        if differing:
            raise InputError(f"{self.label} shares {differing} between layers, yet stores it with differing values.")
        self._unchecked_copies = {} if self.weight_files.are_local else copies

    def _choose(self, loaded: Tensors) -> dict[str, LazyTensor]:
        """Sets and validates `tensors`, in the model's order. Returns the second copies of tied tensors."""
        stored_name = self.structure.stored_name
        chosen: dict[str, LazyTensor] = {}
        copies: dict[str, LazyTensor] = {}
        for name in stored_name:
            if name in loaded:
                kept = chosen.setdefault(stored_name[name], loaded.get(stored_name[name], loaded[name]))
                if kept is not loaded[name]:
                    copies[name] = loaded[name]
        self.tensors = {name: chosen[name] for name in stored_name.values() if name in chosen} | self._unused
        self.specs = {name: tensor.spec for name, tensor in self.tensors.items()}
        self._check_against_config()
        return copies

    def _differing(self, copies: Tensors) -> str | None:
        """Returns the name of the first copy that differs from the tensor that it is tied to. While the files are
        still on the Hub, only the first and last rows are compared."""
        for name, copy in copies.items():
            kept = self.tensors[self.structure.stored_name[name]]
            if copy.spec.shape != kept.spec.shape:
                return name
            runs: Iterable[slice | None] = row_runs(kept.spec) if kept.streams and copy.streams else [None]
            if not self.weight_files.are_local:
                runs = [slice(0, SAMPLED_ROWS), slice(-SAMPLED_ROWS, None)]
            for rows in runs:
                if not np.array_equal(to_float32(copy.read(rows)), to_float32(kept.read(rows)), equal_nan=True):
                    return name
        return None

    def _merge_adapter(self) -> None:
        from woqtool.sources.adapter import Adapter

        adapter = Adapter(self.location)
        if "adapter" not in self.location.identity:
            notice_once(f"{self.label} has an adapter beside its weights. It is merged, as transformers would load it.")
        self.download()
        self._base = self.tensors, adapter.digest()
        base = {name: self.tensors[kept] for name, kept in self.structure.stored_name.items() if kept in self.tensors}
        if (vocabulary := adapter.vocabulary(self.structure)) is not None:
            self._change_config(vocab_size=vocabulary)
        self._arrange(base | adapter.merged_tensors(self.assets, base), announce=False)

    def _chunks(self, name: str, tensor: LazyTensor) -> Iterator[NDArray[Any]]:
        sites = self.structure.sites_of(name)
        if sites and sites[0].expert is not None:
            yield from (self._expert(name, tensor, expert) for expert in range(len(sites)))
        elif tensor.streams and tensor.spec.shape:
            yield from map(tensor.read, row_runs(tensor.spec))
        else:
            yield tensor.read()

    def _expert(self, name: str, stack: LazyTensor, expert: int) -> NDArray[Any]:
        """Returns one expert of a stack, with a leading axis of length 1."""
        from woqtool.sources.renaming import ConvertedTensor

        alone = stack.of_expert(expert) if isinstance(stack, ConvertedTensor) else None
        values = alone.read() if alone else stack.read(slice(expert, expert + 1))
        if values.shape != (1, *stack.spec.shape[1:]):
            raise InputError(f"Expert {expert} of {name} in {self.label} is missing, or doesn't fit its config.")
        return values

    def _check_against_config(self) -> None:
        for site in self.structure.sites.values():
            spec = self.specs.get(site.weight)
            if spec is None and any(key.endswith(".qweight") for key in self.ignored):
                raise quantized_refusal(self.label, {"quant_method": "gptq"})  # Old GPTQ models declare it elsewhere.
            if spec and spec.dtype not in (*FLOAT_NAMES, np.float64):
                raise quantized_refusal(self.label, self._declared)
        if misfit := next(self._misfits(), None):
            raise InputError(f"{misfit}. Check that config.json belongs to these weights.")

    def _misfits(self) -> Iterator[str]:
        if missing := [name for name in self.structure.parameters if name not in self.specs]:
            yield f"{self.label} lacks {len(missing)} of the tensors that its config calls for, such as {missing[0]}"
        patterns = {re.sub(r"\d+", "0", name) for name in self.structure.shapes}
        for key in self.ignored:
            if re.sub(r"\d+", "0", key) in patterns and not self.structure.expects_unused(key):
                yield f"{self.label} has {key}, which is beyond the layers that its config calls for"
        for name, shape in self.structure.shapes.items():
            if (spec := self.specs.get(name)) and spec.shape != shape:
                yield f"{name} of {self.label} is {list(spec.shape)}, and its config calls for {list(shape)}"
