"""Reads a float model's tensors in the layout that a GGUF gives them."""

from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.settings import describe


def source_places(source: SourceModel) -> list[Place]:
    shapes = {name: source.structure.shapes[name] for name in source.structure.stored_name.values()}
    return places(describe(source.assets.resolved_config), shapes)
