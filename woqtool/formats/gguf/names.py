"""Where each of a model's tensors goes in a GGUF, and how it is laid out there."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from woqtool.engine import rope
from woqtool.engine.config_keys import Config
from woqtool.errors import Unsupported
from woqtool.formats.contents import CONV1D_TYPES
from woqtool.formats.gguf.architectures import architecture_of, read_settings

ROPE_FACTORS = "rope_freqs.weight"
# Of the modules in the file. llama.cpp takes any order.
ORDER = """token_embd position_embd output_norm output attn_norm attn_output ffn_norm attn_qkv attn_q attn_k attn_v
    attn_q_norm attn_k_norm ffn_gate ffn_up ffn_down""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Place:
    ours: str
    theirs: str
    flipped: bool  # the model keeps it as [k, n]
    heads: int  # if not 0, rows are reordered within so many heads

    def row_order(self, rows: int) -> NDArray[np.intp]:
        """The model's row for each of the file's."""
        return paired_rows(rows, self.heads) if self.heads else np.arange(rows)


def paired_rows(rows: int, heads: int) -> NDArray[np.intp]:
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


def places(names: Iterable[str], config: Config) -> list[Place]:
    """Under the gguf package's names for them, in the file's order."""
    architecture = architecture_of(config)
    settings = read_settings(config, architecture)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    table = gguf.get_tensor_name_map(kind, settings["block_count"])
    named = {table.get_name(name, (".weight", ".bias")): name for name in names}
    if None in named:
        raise Unsupported(f"the tensor {named[None]}")
    rotated = {"attn_q": settings["head_count"], "attn_k": settings["head_count_kv"]}
    rotated = rotated if architecture.pairs_neighbours else {}
    conv1d = config["model_type"] in CONV1D_TYPES
    return [
        Place(named[theirs], theirs, conv1d and theirs.startswith("blk."), rotated.get(theirs.split(".")[-2], 0))
        for theirs in sorted(named, key=_rank)
    ]


def rope_factors(config: Config) -> NDArray[Any] | None:
    """How far each frequency is slowed, where the file has a tensor for that."""
    rotary = config.get("rope_parameters") or {}
    if rotary.get("rope_type") != "llama3":
        return None
    size = read_settings(config, architecture_of(config))["key_length"]
    plain, scaled = (rope.frequencies(r, size)[0] for r in (rotary | {"rope_type": "default"}, rotary))
    return np.divide(plain, scaled).astype(np.float32)


def _rank(name: str) -> tuple[int, int, bool]:
    *block, module, leaf = name.split(".")
    return int(block[1]) if block else -1, ORDER.index(module) if module in ORDER else len(ORDER), leaf == "bias"
