"""Repacks a model's matrices into the CPU kernels' panels, and keeps them in the cache for the next start."""

import itertools
import os
import shutil
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np

from woqtool import _native
from woqtool.base.cache import PANELS, Cache, UnusableCache, code_id
from woqtool.base.files import atomic_write
from woqtool.base.progress import notice_once, progress
from woqtool.base.text import human_bytes
from woqtool.engines.native.panel_file import mapped_panels, write_panels
from woqtool.engines.native.weights import GgufRows, StoredMatrix, Weights
from woqtool.families.specs import LinearSpec
from woqtool.quant.floats import FLOAT_NAMES, contiguous
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime.matrix import Matrix
from woqtool.runtime.options import Runtime
from woqtool.runtime.panels import Panels, pack_gguf

# Reading and hashing are serial, so several matrices load at once. Each loader holds a copy of one weight.
MOST_LOADERS = 4
SPARE_DISK = 2  # Panels are kept only if the disk has this many times the model's size free.

Group = tuple[LinearSpec, ...]


class _NoRoom(Exception):
    pass


def load_panels(weights: Weights, runtime: Runtime, is_cached: bool) -> dict[Group, list[Panels]]:
    """Returns the matrices of each group of linears that share an input."""
    groups = weights.config.groups()
    if is_cached:
        try:
            return dict(zip(groups, _from_cache(weights, groups, runtime), strict=True))
        except (OSError, UnusableCache, _NoRoom) as error:
            cause = str(getattr(error.__cause__ or error, "strerror", None) or error)
            notice_once(f"Each start repacks this model, since the cache can't keep it: {cause}. See WOQ_CACHE_DIR.")
    return dict(zip(groups, _packed(weights, groups, runtime), strict=True))


def _from_cache(weights: Weights, groups: list[Group], runtime: Runtime) -> list[list[Panels]]:
    cache, file = Cache(), weights.file
    state = file.state()
    key, stamp = list(state), repr([code_id(), state])
    if found := mapped_panels(path := cache.path(key, PANELS), stamp, runtime.threads):
        with suppress(OSError):
            os.utime(path)
        return found
    with cache.entry(key, PANELS):
        if found := mapped_panels(path, stamp, runtime.threads):  # Another run has made it meanwhile.
            return found
        path.unlink(missing_ok=True)
        _require_room(cache, file.file_bytes)
        if (free := shutil.disk_usage(cache.folder).free) < SPARE_DISK * file.file_bytes:
            raise _NoRoom(f"its disk has only {human_bytes(free)} free")
        with atomic_write(path) as output, closing(_packed(weights, groups, runtime)) as packed:
            write_panels(output, stamp, packed)
            _require_room(cache, output.tell())
        if not (found := mapped_panels(path, stamp, runtime.threads)):
            raise _NoRoom("its files can't be mapped")
        cache.trim()
        return found


def _require_room(cache: Cache, size: int) -> None:
    if size > cache.max_bytes:
        raise _NoRoom(f"it takes {human_bytes(size)}, which is over WOQ_CACHE_MAX_GB")


def _packed(weights: Weights, groups: list[Group], runtime: Runtime) -> Generator[list[Panels], None, None]:
    """Yields each group's matrices in turn, and packs only a few ahead of the one that the caller has."""
    team, loaders = _native.ThreadTeam(-(-runtime.threads // MOST_LOADERS)), min(runtime.threads, MOST_LOADERS)

    def pack(stored: StoredMatrix) -> Panels:
        if isinstance(stored, QuantizedWeight):
            return Matrix(stored, runtime.isa, runtime.compute, team).packed
        if isinstance(stored, GgufRows):
            return pack_gguf(*stored, team)
        return _native.DenseMatrix(contiguous(stored).view(np.uint8), FLOAT_NAMES[stored.dtype], team)

    weights.prepare()
    sizes = [sum(spec.outputs * spec.k for spec in group) for group in groups]
    with ThreadPoolExecutor(loaders) as pool, progress(f"Loading {weights.file.label}", sum(sizes)) as advance:
        started = (pool.submit(lambda own: list(map(pack, weights.matrices(own))), group) for group in groups)
        ahead = deque(itertools.islice(started, loaders))
        for size in sizes:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(started, 1))
            advance(size)
