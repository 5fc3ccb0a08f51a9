"""Opens the GGUF that a user has named by a path, by a folder, or by llama.cpp's OWNER/REPO:TAG."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.base.text import some_of
from woqtool.locations.model_files import ModelFiles
from woqtool.storage.gguf.reader import PART, GgufFile

# llama.cpp treats a file whose name has one of these (case-sensitive) as a projector, a draft or an importance matrix.
COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")


class _Beside(ModelFiles):
    """A GGUF and the other parts of its split. Nothing else in their folder matters."""

    def __init__(self, path: Path, is_watched: bool) -> None:
        super().__init__(str(path))
        self._folder, self._is_watched = path.absolute().parent, is_watched
        self.names = {other.name for other in self._folder.iterdir()} if PART.search(path.name) else {path.name}

    def path(self, name: str) -> Path:
        self._watch.add(self._folder / name)
        return self._folder / name

    def require_unchanged(self, *names: str) -> None:
        if self._is_watched:
            super().require_unchanged(*names)


def open_file(path: Path, is_watched: bool = True) -> GgufFile:
    """Files in woq's cache are opened unwatched, since their content identifies them and other runs touch them."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path, or make it with `woq quantize MODEL --gguf-type`.")
    return GgufFile(_Beside(path, is_watched), path.name, str(path))


def open_on_hub(repository: str, tag: str) -> GgufFile:
    from woqtool.locations.hub import locate_on_hub  # The Hub's client is slow to import.

    return open_within(locate_on_hub(repository, None), tag)


def open_within(location: ModelFiles, tag: str | None = None) -> GgufFile:
    """Opens the location's only model, or the one that `llama-server -hf` picks for `tag`, which may be a file name."""
    from woqtool.locations.hub import Repository

    names = location.names if isinstance(location, Repository) else sorted(location.names)
    stems = {name: PurePosixPath(PART.sub("", name)).stem for name in names if _is_model(name)}
    if not stems:
        raise InputError(f"{location.label} has no GGUF of a model. Check the name.")
    found = list(stems) if tag is None else _tagged(stems, tag)
    if tag is None and len(set(stems.values())) > 1:
        raise _choice_needed(location, "several GGUFs", stems)
    if not found:
        raise _choice_needed(location, f"no GGUF for {tag}", stems)
    if len(found) > 1:
        notice_once(f"{location.label} has {some_of(found)}. As with llama-server, the first of them is used.")
    return GgufFile(location, found[0], f"{location.label}:{tag or stems[found[0]]}")


def _is_model(name: str) -> bool:
    """Whether the file is a whole model, or the first part of one."""
    part, file_name = PART.search(name), PurePosixPath(name).name
    is_first = part is None or int(part[1]) == 1
    return name.lower().endswith(".gguf") and is_first and not any(word in file_name for word in COMPANIONS)


def _tagged(stems: Mapping[str, str], tag: str) -> list[str]:
    """Returns the files that match, in the order of the listing.

    llama-server takes a tag that stands anywhere in a path as a word of its own, so that F16 is not BF16. Where that
    finds nothing, woq also takes a file's whole name, and a tag at the end of a name after an underscore.
    """
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    ending = re.compile(rf"(^|[-._]){re.escape(tag.lower().removesuffix('.gguf'))}$", re.IGNORECASE)
    return (
        [name for name in stems if word.search(name)]
        or [name for name in stems if PurePosixPath(name).name.lower() == tag.lower()]
        or [name for name, stem in stems.items() if ending.search(stem)]
    )


def _choice_needed(location: ModelFiles, problem: str, stems: Mapping[str, str]) -> InputError:
    way_out = "Give one's path" if "folder" in location.identity else f"Name one, as in {location.label}:NAME"
    return InputError(f"{location.label} has {problem}. {way_out}: {some_of(list(dict.fromkeys(stems.values())), 8)}.")
