"""Access to models and data sets on the Hugging Face Hub."""

import io
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from woqtool.base.errors import InputError, MachineError, first_line
from woqtool.base.progress import notice
from woqtool.locations.model_files import ADAPTER_CONFIG, CONFIG, Folder, ModelFiles

T = TypeVar("T")

TIMEOUT_SECONDS = 10
IN_EVERY_REPOSITORY = ".gitattributes"
BUSY = (429, 500, 502, 503, 504)


def _with_retries(ask: Callable[[], T]) -> T:
    """Calls `ask`. If the Hub is busy, waits with huggingface_hub's back-off and then calls `ask` once more."""
    try:
        return ask()
    except hub_errors.HfHubHTTPError as error:
        if error.response.status_code not in BUSY:
            raise
        notice(f"The Hub is busy (HTTP {error.response.status_code}). Trying again.")
        request = error.response.request
    hub_utils.http_backoff(
        request.method,  # type: ignore[arg-type]
        str(request.url),
        headers=request.headers,
        timeout=TIMEOUT_SECONDS,
        retry_on_status_codes=BUSY,
    )
    return ask()


class CachedRepository(Folder):
    """The files of a Hub repository that earlier downloads left in the cache, for offline use."""

    def __init__(self, repository: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self.label = repository
        self.identity = {"hub_id": repository, "commit": snapshot.name}
        self.names = {*self.names, *(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))}

    def _no_weights(self) -> Exception:
        return MachineError(f"The weights of {self.label} are not cached. Go online, or give a local folder.")


class Repository(ModelFiles):
    """A Hub repository at one commit, whose files are downloaded when they are needed."""

    def __init__(self, repository: str, commit: str, names: Collection[str]) -> None:
        super().__init__(repository)
        self.commit = commit
        self.names = names
        self.identity = {"hub_id": repository, "commit": commit}
        self._paths: dict[str, Path] = {}

    def path(self, name: str) -> Path:
        if not self.is_local(name):
            self._keep(name, _ask(self.label, partial(hub.hf_hub_download, self.label, name, revision=self.commit)))
        return self._paths[name]

    def is_local(self, name: str) -> bool:
        if name not in self._paths:
            cached = hub.try_to_load_from_cache(self.label, name, revision=self.commit)
            if isinstance(cached, str):
                self._keep(name, cached)
        return name in self._paths

    def open(self, name: str) -> IO[bytes]:
        if self.is_local(name):
            return super().open(name)
        return io.BufferedReader(_RemoteFile(self.label, name, self.commit), buffer_size=1 << 16)

    def _keep(self, name: str, path: str) -> None:
        self._paths[name] = Path(path)
        self._watch.add(Path(path))


class _RemoteFile(io.RawIOBase):
    """A file on the Hub, read by range requests. HfFileSystem would return the wrong bytes from a server that ignores
    the range, and refuses an id without an owner, such as gpt2."""

    def __init__(self, repository: str, name: str, commit: str) -> None:
        self._repository = repository
        self._url = hub.hf_hub_url(repository, name, revision=commit)
        self._position = 0
        self._size = _ask(repository, partial(hub.get_hf_file_metadata, self._url, timeout=TIMEOUT_SECONDS)).size or 0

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
        data = _ask(self._repository, partial(self._read_range, self._position, end))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_range(self, start: int, end: int) -> bytes:
        headers = hub_utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        request: Any = {"headers": headers, "follow_redirects": True, "timeout": 6 * TIMEOUT_SECONDS}
        with hub.get_session().stream("GET", self._url, **request) as response:
            hub_utils.hf_raise_for_status(response)
            if response.status_code != 206:
                raise MachineError(
                    f"The Hub's server ignores range requests. Run `hf download {self._repository}` first."
                )
            return response.read()


def _ask(repository: str, request: Callable[[], T]) -> T:
    """Makes a request about a model's repository, and turns a failure into an error that names the way out."""
    try:
        return _with_retries(request)
    except hub_errors.GatedRepoError as error:  # This must precede its base class, RepositoryNotFoundError.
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


def locate_on_hub(repository: str, revision: str | None) -> ModelFiles:
    """Pins a repository to the revision's commit. If the Hub can't be reached, returns the cached copy instead."""
    markers = (CONFIG, ADAPTER_CONFIG, IN_EVERY_REPOSITORY)
    cached = (hub.try_to_load_from_cache(repository, name, revision=revision) for name in markers)
    snapshot = next((Path(path).parent for path in cached if isinstance(path, str)), None)
    try:
        info = _ask(repository, partial(hub.model_info, repository, revision=revision, timeout=TIMEOUT_SECONDS))
        names = dict.fromkeys(file.rfilename for file in info.siblings or ()).keys()  # in the Hub's order
        if snapshot is None or snapshot.name != info.sha:
            # Downloading a small file records the revision's commit in the cache, for offline use.
            for name in names & {CONFIG, ADAPTER_CONFIG} or names & {IN_EVERY_REPOSITORY}:
                _ask(repository, partial(hub.hf_hub_download, repository, name, revision=revision))
    except MachineError:
        if snapshot is None:
            if hub.is_offline_mode():
                raise MachineError(
                    f"{repository} is neither a folder nor a cached model, and HF_HUB_OFFLINE is set. "
                    "Unset it, or give a local folder."
                ) from None
            raise
        if not hub.is_offline_mode():
            notice(f"The Hub can't be reached, so the cached copy of {repository} is used.")
        return CachedRepository(repository, snapshot)
    return Repository(repository, str(info.sha), names)


def dataset_info(dataset: str, timeout: float = TIMEOUT_SECONDS / 2) -> Any:
    """Returns a data set's metadata. Call this before `datasets`, which retries an unreachable Hub for minutes."""
    return _with_retries(lambda: hub.dataset_info(dataset, timeout=timeout))


def dataset_commit(dataset: str) -> str | None:
    try:
        return dataset_info(dataset).sha
    except (OSError, ValueError, hub_utils.httpx.HTTPError):
        return None


def stream_dataset(name: str) -> Iterator[dict[str, Any]]:
    """Yields the records of OWNER/NAME or OWNER/NAME:SUBSET from its training split, or else from its first split."""
    repository, _, subset = name.partition(":")
    try:
        commit = dataset_info(repository, TIMEOUT_SECONDS).sha
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a file here nor a data set on the Hub. "
            "Check the spelling; for a private or gated one, run `hf auth login`."
        ) from error
    except Exception as error:
        raise _unreachable(name, error) from error

    import datasets

    try:
        splits = datasets.load_dataset(repository, subset or None, revision=commit, streaming=True)
        yield from splits["train" if "train" in splits else next(iter(splits))]
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"The data set {name} can't be read: {first_line(error)}. A subset is named as {repository}:SUBSET."
        ) from error
    except OSError as error:
        raise _unreachable(name, error) from error


def _unreachable(name: str, error: Exception) -> MachineError:
    return MachineError(
        f"{name} is no file here, and can't be fetched from the Hub ({first_line(error)}). "
        "Check the name and the network, or give a file."
    )
