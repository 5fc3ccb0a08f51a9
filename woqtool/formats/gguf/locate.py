"""From what a user calls a GGUF, to its file: a path, a folder, or llama.cpp's OWNER/REPO:TAG."""

import re
from pathlib import Path, PurePosixPath

from woqtool.errors import InputError
from woqtool.formats.gguf.reader import PART, GgufFile
from woqtool.models.hub import locate_on_hub
from woqtool.models.model_files import ModelFiles
from woqtool.text import some_of


class _Beside(ModelFiles):
    """A file and its parts. Nothing else in their folder matters."""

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
    """One in a cache is known by its content, and other runs touch it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path, or make it with `woq quantize MODEL --gguf-type`.")
    return GgufFile(_Beside(path, is_watched), path.name, str(path))


def open_on_hub(repository: str, tag: str) -> GgufFile:
    return open_within(locate_on_hub(repository, None), tag)


def open_within(location: ModelFiles, tag: str | None = None) -> GgufFile:
    """The one model there, or the one whose name ends in `tag`. That may be the whole name, too."""
    stems = {
        name: PurePosixPath(PART.sub("", name)).stem
        for name in sorted(location.names)
        if name.lower().endswith(".gguf")
        and not re.search("mmproj|imatrix", name, re.IGNORECASE)
        and (not (part := PART.search(name)) or int(part[1]) == 1)
    }
    ending = re.compile(rf"(^|[-._]){re.escape((tag or '').lower().removesuffix('.gguf'))}$")
    found = [name for name, stem in stems.items() if tag is None or ending.search(stem.lower())]
    if len(found) == 1:
        return GgufFile(location, found[0], f"{location.label}:{tag or stems[found[0]]}")
    if not stems:
        raise InputError(f"{location.label} has no GGUF of a model. Check the name.")
    what = "several GGUFs" if found else f"no GGUF for {tag}"
    listed = some_of([stems[name] for name in found or stems], 8)
    way_out = "Give one's path" if "folder" in location.identity else f"Name one, as in {location.label}:NAME"
    raise InputError(f"{location.label} has {what}. {way_out}: {listed}.")
