"""What a GGUF holds, in the terms of a checkpoint's summary."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from woqtool.base.errors import Unsupported
from woqtool.base.progress import notice_once, progress
from woqtool.quant.floats import BF16
from woqtool.storage.checkpoint.format import IMPORTED, METADATA_KEY
from woqtool.storage.gguf import sampling
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.safetensors import TensorSpec
from woqtool.storage.summary import summarize

DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BF16}
ROLES = {"token_embd.weight": "embedding", "per_layer_token_embd.weight": "embedding", "output.weight": "head"}


@dataclass(frozen=True)
class StoredLayer:
    name: str
    n: int
    k: int
    role: str
    nbytes: int
    kind: str
    method: str

    def metadata(self) -> dict[str, Any]:
        return {"type": self.kind, "method": self.method}


def packed_layers(file: GgufFile) -> list[StoredLayer]:
    method = str(file.record.get("settings", {}).get("method", IMPORTED))
    return [
        StoredLayer(name, x.size // x.shape[-1], x.shape[-1], ROLES.get(name, "linear"), x.nbytes, x.kind, method)
        for name, x in file.tensors.items()
        if x.kind not in DTYPES
    ]


def summarize_gguf(file: GgufFile) -> dict[str, Any]:
    floats = {name: TensorSpec(DTYPES[x.kind], x.shape) for name, x in file.tensors.items() if x.kind in DTYPES}
    return summarize(packed_layers(file), floats, (), file.file_bytes)


def plain_keys(file: GgufFile) -> dict[str, Any]:
    """All but the vocabulary and such lists."""
    return {key: value for key, value in file.keys.items() if not isinstance(value, list) and key != METADATA_KEY}


def stated_sampling(file: GgufFile) -> dict[str, Any]:
    """Returns the file's sampling settings under the names that a generation config has for them."""
    shared = {name: setting for name, setting in sampling.SETTINGS.items() if setting.transformers_default is not None}
    found = {x.source_key: file.key(sampling.PREFIX + name, type(x.transformers_default)) for name, x in shared.items()}
    return {name: value for name, value in found.items() if value is not None}


def damaged_tensors(file: GgufFile) -> list[str]:
    """Without woq's checksums, only a value that is no number tells."""
    if file.record:
        return file.changed_tensors()
    damaged = []
    file.paths()
    with progress("Verifying", file.file_bytes) as advance:
        for name, tensor in file.tensors.items():
            try:
                if not all(np.isfinite(file.decode(name, rows)).all() for rows in file.runs(name)):
                    damaged.append(name)
            except Unsupported:
                notice_once(f"woq can't decode {tensor.kind}, so the tensors of that type are not checked.")
            advance(tensor.nbytes)
    return damaged
