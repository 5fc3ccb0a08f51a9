"""A model's files, in a folder or on the Hub. They are found once, and a file that changes later is an error."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from woqtool.base.advice import gguf_refusal, take_declaration
from woqtool.base.errors import InputError, WoqError
from woqtool.base.files import Watch, require_disk
from woqtool.base.text import parse_json, some_of, to_json
from woqtool.locations.limits import FILE_NAME, MAX_FILE_BYTES

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
)
SMALL_FILES = (*TOKENIZER_FILES, CONFIG, GENERATION_CONFIG, "*processor_config.json")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; either may be sharded
CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHT_FILES)


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))


def hub_cache() -> Path:
    from huggingface_hub import constants  # A local file is opened without the Hub's client.

    return Path(constants.HF_HUB_CACHE)


class ModelFiles(ABC):
    names: Collection[str]
    identity: dict[str, Any]  # This goes in a checkpoint's metadata, so it has no local path.

    def __init__(self, label: str) -> None:
        self.label = label
        self._watch = Watch()

    @abstractmethod
    def path(self, name: str) -> Path:
        """Returns the file's local path, and downloads the file if necessary."""

    def is_local(self, name: str) -> bool:
        return True

    def open(self, name: str) -> IO[bytes]:
        """Opens a file so that a part can be read without downloading the rest."""
        return self.path(name).open("rb")

    def fetch(self, sizes: Mapping[str, int]) -> None:
        """Downloads whichever of these files aren't local, if the disk has room for them all."""
        if needed := sum(size for name, size in sizes.items() if not self.is_local(name)):
            require_disk(hub_cache(), needed, f"Downloading {self.label}", "move HF_HOME")
        for name in sizes:
            self.path(name)

    def require_unchanged(self, *names: str) -> None:
        """Raises if any of the named files (by default, any of the model's) has changed."""
        self._watch.require_unchanged(*map(self.path, names))

    @property
    def state(self) -> object:
        """Returns a value that changes whenever the weights or the adapter do, without reading the weights."""
        return self.identity

    @property
    def has_weights(self) -> bool:
        return any(name in self.names or f"{name}.index.json" in self.names for name in WEIGHT_FILES)

    @property
    def has_only_ggufs(self) -> bool:
        return not self.has_weights and bool(matching(self.names, ["*.gguf"]))

    @property
    def has_adapter(self) -> bool:
        return bool(matching(self.names, ADAPTER_FILES))

    @cached_property
    def small_files(self) -> Mapping[str, bytes]:
        if CONFIG not in self.names:
            if not self.has_weights:
                raise self._no_weights()
            raise InputError(f"{self.label} has no {CONFIG}. Give a model saved by transformers' save_pretrained.")
        return {name: self.read(name) for name in matching(self.names, SMALL_FILES) if FILE_NAME.fullmatch(name)}

    def undeclared(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Returns the small files with the quantization settings removed from the config, and those settings."""
        config = parse_json(self.small_files[CONFIG], f"{CONFIG} of {self.label}")
        declared = take_declaration(config)
        return {**self.small_files, **({CONFIG: to_json(config).encode()} if declared else {})}, declared

    def licence(self) -> dict[str, str]:
        """Returns the licence in the model card's front matter, for an export's card. Empty if the card has none."""
        with suppress(OSError, WoqError):
            if CARD in self.names:
                with self.path(CARD).open("rb") as file:
                    front = file.read(100_000).decode("utf-8-sig", "replace").partition("\n---")[0]
                found = re.search(r"^license:\s*[\"']?([\w.+-]+)", front, re.MULTILINE)
                return {"license": found[1]} if found and front.startswith("---") else {}
        return {}

    def adapter_config(self) -> dict[str, Any]:
        if ADAPTER_CONFIG not in self.names:
            raise self._no_adapter(ADAPTER_CONFIG)
        return self.read_json(ADAPTER_CONFIG)

    def adapter_weight_file(self) -> str:
        for name in ADAPTER_WEIGHT_FILES:
            if name in self.names:
                return name
        raise self._no_adapter(ADAPTER_WEIGHT_FILES[0])

    def all_files(self) -> list[str]:
        """Returns the names of the small files, the weights with their index, and the adapter's files."""
        weights = self.weight_files
        indexes = [f"{name}.index.json" for name in WEIGHT_FILES if weights[0] not in WEIGHT_FILES]
        adapter = [ADAPTER_CONFIG, self.adapter_weight_file()] if self.has_adapter else []
        return [*self.small_files, *weights, *matching(self.names, indexes)[:1], *adapter]

    @cached_property
    def weight_files(self) -> list[str]:
        for name in WEIGHT_FILES:
            if name in self.names:
                return [name]
            if (index := f"{name}.index.json") in self.names:
                shards = self.read_json(index).get("weight_map")
                if not isinstance(shards, dict):
                    raise InputError(f"{index} of {self.label} has no weight_map. Fetch it again.")
                files = sorted(set(map(str, shards.values())))
                if missing := [file for file in files if file not in self.names]:
                    raise InputError(f"{self.label} lacks {missing[0]}, which {index} lists. Fetch the model again.")
                return files
        raise self._no_weights()

    def read(self, name: str) -> bytes:
        path = self.path(name)
        self.require_unchanged(name)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{name} of {self.label} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        data = path.read_bytes()
        self.require_unchanged(name)
        return data

    def read_json(self, name: str) -> dict[str, Any]:
        return parse_json(self.read(name), f"{name} of {self.label}")

    def _no_weights(self) -> Exception:
        if matching(self.names, ["*.gguf"]):
            return gguf_refusal(self.label)
        return InputError(
            f"{self.label} has neither {' nor '.join(WEIGHT_FILES)}, whole or sharded. "
            + (self._adapters_within() or "Give a model with float weights saved by transformers.")
        )

    def _no_adapter(self, name: str) -> InputError:
        way_out = self._adapters_within() or "An adapter is the folder that PEFT's save_pretrained writes."
        if self.has_weights:
            way_out = f"If its own weights are the whole model, remove {matching(self.names, ADAPTER_FILES)[0]}."
        return InputError(f"{self.label} has no {name}. {way_out}")

    def _adapters_within(self) -> str | None:
        """A training run saves its checkpoints in subfolders, and so does PEFT with named adapters."""
        folders = [name.rpartition("/")[0] for name in matching(self.names, [f"*/{ADAPTER_CONFIG}"])]
        return f"There are adapters in {some_of(folders)}: give one of those folders." if folders else None


class Folder(ModelFiles):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self.folder = folder.absolute()
        paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"), *folder.glob(f"*/{ADAPTER_CONFIG}"))
        self.names: Collection[str] = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
        self.identity = {"folder": folder.resolve().name}
        # Absent files that would change the model are watched too. Any other file, such as a log, may come and go.
        watched = matching(self.names, (*SMALL_FILES, "*.index.json", "*-of-*"))
        for name in (*watched, *WEIGHT_FILES, *ADAPTER_FILES):
            self.path(name)

    def path(self, name: str) -> Path:
        if name != CARD:  # The card isn't watched, since it is not part of the model.
            self._watch.add(self.folder / name)
        return self.folder / name

    @property
    def state(self) -> object:
        names = self.weight_files if self.has_weights else []
        paths = map(self.path, [*names, *ADAPTER_FILES])
        return [(str(path), self._watch.states[path]) for path in paths]


class Adapted(ModelFiles):
    """A base model and an adapter, as if the adapter had been saved in the base's folder. The adapter's files take
    precedence, since a fine-tune may have changed the tokenizer and the generation settings."""

    def __init__(self, base: ModelFiles, adapter: ModelFiles) -> None:
        super().__init__(f"{base.label} with the adapter {adapter.label}")
        self.identity = base.identity | {"adapter": adapter.identity}
        self._base, self._adapter = base, adapter
        own = matching(adapter.names, (*ADAPTER_FILES, *TOKENIZER_FILES, GENERATION_CONFIG))
        replaced = matching(base.names, TOKENIZER_FILES) if matching(own, VOCABULARY_FILES) else []
        if "tokenizer_config.json" in own and adapter.read_json("tokenizer_config.json").get("chat_template"):
            replaced += matching(base.names, TEMPLATE_FILES)  # These would override the adapter's template.
        self._owners = {name: base for name in base.names if name not in replaced} | dict.fromkeys(own, adapter)
        self.names = self._owners.keys()

    def path(self, name: str) -> Path:
        return self._owners[name].path(name)

    def is_local(self, name: str) -> bool:
        return self._owners[name].is_local(name)

    def open(self, name: str) -> IO[bytes]:
        return self._owners[name].open(name)

    def require_unchanged(self, *names: str) -> None:
        for name in names:
            self._owners[name].require_unchanged(name)
        if not names:
            self._base.require_unchanged()
            self._adapter.require_unchanged()

    @property
    def state(self) -> object:
        return [self._base.state, self._adapter.state]
