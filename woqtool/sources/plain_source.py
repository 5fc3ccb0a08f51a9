"""A model of a common family, opened without torch, which takes longer to import than a billion weights take to round.

transformers still resolves the config and the tokenizer, in a process from which torch is hidden. The native engine's
specs then give the structure. If anything is unusual, the caller opens a SourceModel, which can say what.
"""

import json
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from woqtool.base.errors import Unsupported
from woqtool.base.text import parse_json
from woqtool.families.decoder import interpret
from woqtool.families.specs import AttentionSpec, DecoderConfig, LinearSpec
from woqtool.locations.model_files import CONFIG, ModelFiles
from woqtool.quant.floats import FLOAT_NAMES
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.sources.stored import LazyTensor
from woqtool.storage.checkpoint import format as fmt

# Their tensors have the same names on disk as loaded, and their modules are in the order of _in_order().
PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite", "smollm3", "olmo2", "gemma3_text")
CHILD = """
import gc, os, pickle, sys
gc.disable()
sys.modules["torch"] = None
files, answer, sys.stdout = pickle.load(sys.stdin.buffer), sys.stdout.buffer, sys.stderr
from woqtool.models.assets import Assets
assets = Assets(files, "")
pickle.dump((assets.class_name, assets.has_tokenizer, assets.embedded()), answer)
answer.flush()
os._exit(0)
"""


def open_plain(location: ModelFiles) -> SourceModel | None:
    """It serves only for plain rounding into a checkpoint."""
    config = parse_json(location.small_files[CONFIG], f"{CONFIG} of {location.label}")
    is_special = location.has_adapter or "auto_map" in config or location.undeclared()[1]
    if is_special or config.get("model_type") not in PLAIN_TYPES:
        return None
    try:
        return PlainSource(location)
    except Unsupported:
        return None


@dataclass(frozen=True)
class PlainAssets:
    files: Mapping[str, bytes]
    class_name: str
    has_tokenizer: bool
    blobs: dict[str, bytes]

    def embedded(self) -> dict[str, bytes]:
        return self.blobs


class PlainStructure:
    routers: frozenset[str] = frozenset()

    def __init__(self, config: DecoderConfig) -> None:
        modules, shapes = {name: place for place, name in enumerate(_in_order(config))}, config.shapes()
        self.parameters = sorted(shapes, key=lambda name: modules[name.rpartition(".")[0]])
        self.shapes, self.stored_name = shapes, {name: name for name in self.parameters}
        roles = {config.embedding.name: "embedding", "lm_head": "head"}
        tied = {config.embedding.name: () if config.head else ("lm_head",)}
        self.sites = {
            spec.name: Site(spec.name, spec.n, spec.k, roles.get(spec.name, "linear"), False, tied.get(spec.name, ()))
            for spec in sorted(config.parts(LinearSpec), key=lambda spec: modules[spec.name])
        }

    def sites_of(self, tensor: str) -> list[Site]:
        site = self.sites.get(tensor.removesuffix(".weight"))
        return [site] if site else []

    def unquantizable(self) -> dict[str, int]:
        return {}


class PlainSource(SourceModel):
    assets: Any
    structure: Any

    def _set_files(self, files: Mapping[str, bytes], **changes: Any) -> None:
        child = subprocess.run([sys.executable, "-P", "-c", CHILD], input=pickle.dumps(files), capture_output=True)
        if child.returncode:
            raise Unsupported("files that transformers needs torch for, or refuses")
        self.assets = PlainAssets(files, *pickle.loads(child.stdout))
        self.structure = PlainStructure(interpret(json.loads(self.assets.blobs[fmt.RESOLVED + CONFIG])))

    def _decode(self, stored: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        floats = {name: tensor.spec.shape for name, tensor in stored.items() if tensor.spec.dtype in FLOAT_NAMES}
        if len(floats) < len(stored) or floats != self.structure.shapes:
            raise Unsupported("other tensors than the config calls for")
        return stored

    def _rename(self, stored: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
        return dict(stored), {}

    def _check_against_config(self) -> None:
        """_decode() has."""


def _in_order(config: DecoderConfig) -> list[str | None]:
    parts: list[Any] = [config.embedding]
    for layer in config.layers:
        attention, mlp = layer.mixer, layer.mlp
        assert isinstance(attention, AttentionSpec) and mlp
        parts += [*attention.inputs, attention.out, attention.query_norm, attention.key_norm, *mlp.up, mlp.down]
        parts += [layer.mixer_norm, layer.after_mixer_norm, layer.mlp_norm, layer.after_mlp_norm]
    return [part.name for part in (*parts, config.final_norm, config.head) if part]
