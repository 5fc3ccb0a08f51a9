"""Where a float model's files are: a folder, or a repository on the Hub."""

import fnmatch
import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hub
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.errors import InputError, MachineError, first_line
from woqtool.files import require_disk
from woqtool.progress import notice
from woqtool.text import parse_json

HUB_TIMEOUT_SECONDS = 10
CONFIG = "config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
SMALL_FILES = (
    *VOCABULARY_FILES,
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # by preference; either may be an index of shards


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))


def hub_cache() -> Path:
    return Path(hub_constants.HF_HUB_CACHE)


class Location(ABC):
    label: str
    names: Collection[str]
    identity: dict[str, str]  # for a checkpoint's metadata, so no local path

    @abstractmethod
    def path(self, name: str) -> Path:
        """The file on this machine, downloaded if need be."""

    def open(self, name: str) -> IO[bytes]:
        """For reading a header, without downloading the rest."""
        return self.path(name).open("rb")

    def fetch(self, sizes: Mapping[str, int]) -> dict[str, Path]:
        return {name: self.path(name) for name in sizes}

    def small_files(self) -> dict[str, bytes]:
        if CONFIG not in self.names:
            if "adapter_config.json" in self.names:
                raise InputError(f"{self.label} is an adapter. Merge it into its base model, and give that.")
            raise InputError(f"{self.label} has no {CONFIG}. Give a model saved by transformers' save_pretrained.")
        return {name: self.read(name) for name in matching(self.names, SMALL_FILES) if fmt.FILE_NAME.fullmatch(name)}

    def weight_files(self) -> list[str]:
        for name in WEIGHT_FILES:
            if name in self.names:
                return [name]
            if (index := f"{name}.index.json") in self.names:
                shards = parse_json(self.read(index), f"{index} of {self.label}").get("weight_map")
                if not isinstance(shards, dict):
                    raise InputError(f"{index} of {self.label} has no weight_map. Fetch it again.")
                files = sorted(set(map(str, shards.values())))
                if missing := [file for file in files if file not in self.names]:
                    raise InputError(f"{self.label} lacks {missing[0]}, which {index} lists. Fetch the model again.")
                return files
        raise self._no_weights()

    def _no_weights(self) -> Exception:
        return InputError(
            f"{self.label} has neither {' nor '.join(WEIGHT_FILES)}, whole or sharded. "
            "Give a model with float weights saved by transformers."
        )

    def read(self, name: str) -> bytes:
        path = self.path(name)
        if path.stat().st_size > fmt.MAX_FILE_BYTES:
            raise InputError(f"{name} of {self.label} is over the limit of {fmt.MAX_FILE_BYTES:,} bytes.")
        return path.read_bytes()


class Folder(Location):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.label = str(folder)
        paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
        self.names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
        self.identity = {"folder": folder.resolve().name}

    def path(self, name: str) -> Path:
        return self.folder / name


class CachedRepository(Folder):
    """What earlier downloads left of a repository."""

    def __init__(self, repository: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self.label = repository
        self.identity = {"hub_id": repository, "commit": snapshot.name}

    def _no_weights(self) -> Exception:
        return MachineError(f"The weights of {self.label} are not cached. Go online, or give a local folder.")


class Repository(Location):
    def __init__(self, repository: str, commit: str, names: Collection[str]) -> None:
        self.label = repository
        self.commit = commit
        self.names = names
        self.identity = {"hub_id": repository, "commit": commit}

    def path(self, name: str) -> Path:
        with _hub_errors(self.label):
            return self._cached(name) or Path(hub.hf_hub_download(self.label, name, revision=self.commit))

    def open(self, name: str) -> IO[bytes]:
        if cached := self._cached(name):
            return cached.open("rb")
        return io.BufferedReader(_RemoteFile(self.label, name, self.commit), buffer_size=1 << 16)

    def fetch(self, sizes: Mapping[str, int]) -> dict[str, Path]:
        needed = sum(size for name, size in sizes.items() if not self._cached(name))
        require_disk(hub_cache(), needed, f"Downloading {self.label}", "move HF_HOME")
        return super().fetch(sizes)

    def _cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.label, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None


class _RemoteFile(io.RawIOBase):
    """A file on the Hub, read by range requests."""

    def __init__(self, repository: str, name: str, commit: str) -> None:
        self._repository = repository
        self._url = hub.hf_hub_url(repository, name, revision=commit)
        self._position = 0
        with _hub_errors(repository):
            self._size = hub.get_hf_file_metadata(self._url, timeout=HUB_TIMEOUT_SECONDS).size or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        headers = hub_utils.build_hf_headers() | {"Range": f"bytes={self._position}-{end - 1}"}
        request = {"headers": headers, "follow_redirects": True, "timeout": 6 * HUB_TIMEOUT_SECONDS}
        with _hub_errors(self._repository), hub.get_session().stream("GET", self._url, **request) as response:  # type: ignore[arg-type]
            hub_utils.hf_raise_for_status(response)
            if response.status_code != 206:
                raise MachineError(
                    f"The Hub's server ignores range requests. Run `hf download {self._repository}` first."
                )
            data = response.read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:  # before its parent, RepositoryNotFoundError
        raise InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no such revision. Check --revision.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repository} is neither a folder here nor a model on the Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except (OSError, hub_utils.httpx.HTTPError) as error:
        raise MachineError(
            f"Can't fetch {repository} from the Hub ({first_line(error)}). "
            "Check the name and the network, or give a local folder."
        ) from error


def locate(model: str | Path, revision: str | None = None) -> Location:
    path = Path(model).expanduser()
    if str(model) and path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for Hub models, and {model} is a folder. Leave it out.")
        return Folder(path)
    if path.is_file():
        raise InputError(f"{model} is a file. Give the folder that holds the float model's {CONFIG}, or a Hub id.")
    try:
        hub_utils.validate_repo_id(str(model))
    except hub_errors.HFValidationError as error:
        raise InputError(f"There is no folder {str(model)!r}, and that is not a Hub id. Check the path.") from error
    return locate_on_hub(str(model), revision)


def locate_on_hub(repository: str, revision: str | None) -> Location:
    config = hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
    try:
        with _hub_errors(repository):
            info = hub.model_info(repository, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
            names = {file.rfilename for file in info.siblings or ()}
            if CONFIG in names and not (isinstance(config, str) and Path(config).parent.name == info.sha):
                hub.hf_hub_download(repository, CONFIG, revision=revision)  # records the revision, for offline use
    except MachineError:
        if not isinstance(config, str):
            if hub.is_offline_mode():
                raise MachineError(
                    f"{repository} is neither a folder nor a cached model, and HF_HUB_OFFLINE is set. "
                    "Unset it, or give a local folder."
                ) from None
            raise
        if not hub.is_offline_mode():
            notice(f"The Hub can't be reached, so the cached copy of {repository} is used.")
        return CachedRepository(repository, Path(config).parent)
    return Repository(repository, str(info.sha), names)


def locate_source(checkpoint: Checkpoint, source: str | Path | None) -> Location:
    """`source`, or else the model that the checkpoint names."""
    named = checkpoint.source
    if source is not None:
        same_repository = str(source) == named.get("hub_id") and not Path(source).is_dir()
        return locate(source, str(named.get("commit")) if same_repository else None)
    if "imported" in named:
        raise InputError(
            f"{checkpoint.path} was imported, so it doesn't name its float model. "
            "Give that with --source, or in a recipe with `model`."
        )
    if "hub_id" in named:
        return locate_on_hub(str(named["hub_id"]), str(named.get("commit")))
    name = Path(str(named.get("folder"))).name
    beside = checkpoint.path.resolve().parent
    for place in (Path(name), beside / name, *(place for place in (Path.cwd(), beside) if place.name == name)):
        if (place / CONFIG).is_file():
            return Folder(place)
    raise InputError(
        f"{checkpoint.path} was made from a folder named {name!r}, which is neither here nor beside it. "
        "Give its path with --source, or in a recipe with `model`."
    )


def dataset_commit(dataset: str) -> str | None:
    """None if the Hub can't be asked."""
    try:
        return hub.dataset_info(dataset, timeout=HUB_TIMEOUT_SECONDS / 2).sha
    except (OSError, ValueError, hub_utils.httpx.HTTPError):
        return None
