"""A model's panels as one file, which is mapped and never copied.

The file holds each matrix's panels, then an index as JSON, and then the index's length and checksum. The index has
each matrix's checksum.
"""

import json
import mmap
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from woqtool.runtime.panels import Panels, map_panels

ALIGNMENT = 64  # a cache line
FOOTER = struct.Struct("<QQ")


def write_panels(file: BinaryIO, stamp: str, groups: Iterable[list[Panels]]) -> None:
    """`stamp` identifies the model's file and the code that packed it."""
    index: list[list[object]] = []
    for group in groups:
        index.append(entries := [])
        for matrix in group:
            file.write(bytes(-file.tell() % ALIGNMENT))
            entries.append((matrix.form, file.tell(), matrix.nbytes, xxhash.xxh3_64_intdigest(matrix.panels.data)))
            file.write(matrix.panels.data)
    data = json.dumps({"stamp": stamp, "groups": index}).encode()
    file.write(data + FOOTER.pack(len(data), xxhash.xxh3_64_intdigest(data)))


def mapped_panels(path: Path, stamp: str, threads: int) -> list[list[Panels]] | None:
    """Returns the groups that were written, or None if the file is absent, damaged or has another stamp."""
    with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length, checksum = FOOTER.unpack(mapping[-FOOTER.size :])
        data = mapping[-FOOTER.size - length : -FOOTER.size] if length < len(mapping) else b""
        if xxhash.xxh3_64_intdigest(data) != checksum or (index := json.loads(data))["stamp"] != stamp:
            return None
        with suppress(AttributeError, OSError):  # Only Linux has this advice.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        entries = [entry for group in index["groups"] for entry in group]
        with ThreadPoolExecutor(threads) as pool:  # This also pages the panels in, which the first token would do.
            found = list(pool.map(xxhash.xxh3_64_intdigest, (whole[at : at + size].data for _, at, size, _ in entries)))
        if found == [entry[-1] for entry in entries]:
            return [[map_panels(form, whole[at : at + size]) for form, at, size, _ in x] for x in index["groups"]]
    return None
