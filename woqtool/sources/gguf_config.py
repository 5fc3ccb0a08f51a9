"""Relates a GGUF to a transformers model: the config that its keys describe, and the places of the model's tensors."""

import json

from woqtool.base.errors import InputError, Unsupported, first_line
from woqtool.locations.model_files import CONFIG
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf import settings as gguf_settings
from woqtool.storage.gguf.config import config_of
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.reader import GgufFile


def source_places(source: SourceModel) -> list[Place]:
    shapes = {name: source.structure.shapes[name] for name in source.structure.stored_name.values()}
    return places(gguf_settings.describe(source.assets.resolved_config), shapes)


def assets_of(file: GgufFile) -> Assets:
    """Returns the file's config for transformers. Raises Unsupported if transformers' defaults change its meaning."""
    config = config_of(file)
    assets = Assets({CONFIG: json.dumps(config).encode()}, file.label)
    try:
        resolved = gguf_settings.describe(assets.resolved_config)
    except InputError as error:
        raise Unsupported(f"these settings ({first_line(error)})") from error
    expected = gguf_settings.describe(config).differences(file.keys)
    if changed := resolved.differences(file.keys).keys() - expected.keys():
        raise Unsupported(f"the setting {file.architecture}.{min(changed)}")
    return assets
