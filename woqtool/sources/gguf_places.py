"""Reads a float model's tensors in the layout that a GGUF gives them."""

from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from woqtool.storage.gguf.names import Order, Place, places
from woqtool.storage.gguf.settings import describe

if TYPE_CHECKING:
    from woqtool.sources.source import SourceModel


def source_rows(source: "SourceModel", place: Place, expert: int, rows: slice | Order) -> NDArray[Any]:
    """One of a matrix's `pieces`, as the source has it."""
    site = source.structure.sites.get(place.layers[expert])
    read = partial(source.matrix, site) if site else partial(source.read, place.ours)
    return read(rows) if isinstance(rows, slice) else read()[rows]


def source_places(source: "SourceModel") -> list[Place]:
    structure = source.structure
    return places(
        describe(source.assets.resolved_config), {x: structure.shapes[x] for x in structure.stored_name.values()}
    )
