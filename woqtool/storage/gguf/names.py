"""Where each of a model's tensors goes in a GGUF, and how it is laid out there."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import Unsupported
from woqtool.quant.layer import Layer
from woqtool.storage.checkpoint.format import EXPERTS
from woqtool.storage.gguf.settings import GgufModel
from woqtool.storage.gguf.tables import constants, tensor_mapping
from woqtool.storage.safetensors import matrix_runs
from woqtool.tokenization.interface import MOST_PADDING

Order = NDArray[np.intp]

LANGUAGE_MODEL = "model.language_model."
# The gguf package knows these tensors by the names that published files give them.
RENAMED = {"dt_bias": "dt_proj.bias", "sinks": "sinks.weight", "layer_scalar": "layer_scalar.weight"}
ROUTER_GAINS = {"scale": "ffn_gate_inp", "per_expert_scale": "ffn_down_exps"}
# The order in which woq writes the modules. llama.cpp accepts any order.
ORDER = """token_embd position_embd output_norm output attn_norm attn_output ffn_norm attn_qkv attn_q attn_k attn_v
    attn_q_norm attn_k_norm ffn_gate ffn_up ffn_down""".split()  # noqa: SIM905


@dataclass(frozen=True, eq=False)
class Place:
    """One tensor of a GGUF, and how it is made from a tensor of the model."""

    ours: str  # the name in transformers
    theirs: str  # the name in the GGUF
    shape: tuple[int, ...]  # the shape in the GGUF
    flipped: bool = False  # the model stores the tensor as [k, n]
    experts: int = 0  # the number of experts, if the tensor is a stack of them
    rows: Order | None = None  # the model's row for each row of the GGUF, within an expert
    column_runs: Order | None = None  # the same for columns, which move in runs of equal length
    change: Literal["plus one", "minus exp"] | None = None
    parts: tuple[str, ...] = ()  # each expert's module, if the model stores a stack's experts apart

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether llama.cpp accepts the tensor in any type. Routers and convolutions must be fp32."""
        return len(self.shape) > 1 and not re.search(r"gate_inp|conv1d|\.conv\.|\.bias$", self.theirs)

    @property
    def layers(self) -> list[str]:
        """The names of the quantized layers that make up the tensor: one, or one for each expert."""
        stem = self.ours.removesuffix(".weight")
        return list(self.parts) or [f"{stem}.{expert}" for expert in range(self.experts)] or [stem]

    @property
    def unit(self) -> int:
        """The number of columns that stay together, which a type's block size must divide."""
        return self.shape[-1] // (1 if self.column_runs is None else len(self.column_runs))

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a file's tensor may have this shape. Converters drop axes of length 1, and a vocabulary's padding."""
        if self.theirs in ("token_embd.weight", "output.weight", "per_layer_token_embd.weight"):
            return shape[1:] == self.shape[1:] and 0 <= self.shape[0] - shape[0] <= MOST_PADDING
        return [size for size in shape if size > 1] == [size for size in self.shape if size > 1]

    def pieces(self) -> Iterator[tuple[int, slice | Order]]:
        """Yields a matrix's pieces in the file's order, each as an index into `layers` and the rows of that layer."""
        if self.rows is not None:
            runs: Iterable[slice | Order] = [self.rows]
        elif self.flipped or self.experts:
            runs = [slice(0, self.shape[-2])]
        else:
            runs = matrix_runs(*self.shape)
        return itertools.product(range(self.experts or 1), runs)

    def with_columns(self, rows: NDArray[Any], undo: bool = False) -> NDArray[Any]:
        """Returns the rows with their columns in the file's order. They may be floats, or the bytes of blocks."""
        if self.column_runs is None:
            return rows
        order = self.column_runs.argsort() if undo else self.column_runs
        return rows.reshape(len(rows), len(order), -1)[:, order].reshape(rows.shape)

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns the model's whole tensor in the file's layout."""
        values = values.swapaxes(-1, -2) if self.flipped else values
        values = values if self.rows is None else values.take(self.rows, axis=int(self.experts > 0))
        values = self.with_columns(values.reshape(self.shape))
        if self.change:
            return values + 1 if self.change == "plus one" else -np.exp(values)
        return np.ascontiguousarray(values)

    def restore(self, values: NDArray[Any], into: NDArray[Any]) -> None:
        """Undoes `arrange`, and writes the result to `into`. Both arrays may hold only some experts of a stack."""
        if self.change:
            values = values - 1 if self.change == "plus one" else np.log(-values)
        target = into.swapaxes(-1, -2) if self.flipped else into
        rows = slice(None) if self.rows is None else self.rows
        part = (slice(None), rows) if self.experts else (rows,)
        target[part] = self.with_columns(values, undo=True).reshape(target[part].shape)


def paired_rows(rows: int, heads: int) -> Order:
    """Returns the row order that interleaves the two halves of each head, for RoPE that pairs neighbours."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


def places(model: GgufModel, floats: Mapping[str, tuple[int, ...]], layers: Iterable[Layer] = ()) -> list[Place]:
    """Returns the places of a model's tensors, in the file's order. A multimodal model's towers are left out."""
    shapes = {
        name: (*shape[:-2], shape[-1], shape[-2]) if _is_flipped(name, shape, model) else shape
        for name, shape in floats.items()
    }
    counts = Counter[str]()
    for layer in layers:
        stack, _, number = layer.name.rpartition(".")
        counts[stack] += 1
        if EXPERTS in layer.name and number.isdecimal():
            shapes[stack] = (counts[stack], layer.n, layer.k)
        else:
            shapes[f"{layer.name}.weight"] = (layer.n, layer.k)
    if any(name.startswith(LANGUAGE_MODEL) for name in shapes):
        shapes = {name: shape for name, shape in shapes.items() if name.startswith((LANGUAGE_MODEL, "lm_head."))}
    kind = next(kind for kind, name in constants.MODEL_ARCH_NAMES.items() if name == model.architecture.name)
    table = tensor_mapping.get_tensor_name_map(kind, model.settings["block_count"])
    found: list[Place] = []
    for name, shape in shapes.items():
        place = Place(name, "", shape, _is_flipped(name, shape, model))
        if EXPERTS in name:
            found += _stacks(place, model)
            continue
        owner, _, leaf = name.replace(LANGUAGE_MODEL, "model.").rpartition(".")
        if owner.endswith(".router") and leaf in ROUTER_GAINS:
            theirs = f"blk.{owner.split('.')[-2]}.{ROUTER_GAINS[leaf]}.scale"
        elif (theirs := table.get_name(f"{owner}.{RENAMED.get(leaf, leaf)}", (".weight", ".bias"))) is None:
            raise Unsupported(f"the tensor {name}")
        found.append(_laid_out(replace(place, theirs=theirs), model))
    return sorted(found, key=lambda place: _rank(place.theirs))


def _is_flipped(name: str, shape: tuple[int, ...], model: GgufModel) -> bool:
    if model.family.transposed:
        return f".{model.family.layer}." in name and len(shape) == 2
    return _interleaves_experts(model) and len(shape) == 3


def _interleaves_experts(model: GgufModel) -> bool:
    return model.family.mixture is not None and model.family.mixture.is_interleaved


def _stacks(place: Place, model: GgufModel) -> list[Place]:
    named = re.search(r"\.(\d+)(?:\.\w+)?\.experts\.(gate_up|down)_proj(_bias)?$", place.ours)
    if named is None:
        raise Unsupported(f"the tensor {place.ours}")
    pattern = f"blk.{named[1]}.ffn_{{}}_exps.{'bias' if named[3] else 'weight'}"
    count, n, *k = place.shape
    if named[2] == "down" or model.architecture.fuses_experts:
        return [replace(place, theirs=pattern.format(named[2]), experts=count)]
    halves = np.arange(n).reshape(-1, 2).T if _interleaves_experts(model) else np.arange(n).reshape(2, -1)
    return [
        replace(place, theirs=pattern.format(part), shape=(count, n // 2, *k), experts=count, rows=rows)
        for part, rows in zip(("gate", "up"), halves, strict=True)
    ]


def _laid_out(place: Place, model: GgufModel) -> Place:
    module, settings = _module(place.theirs), model.settings
    if len(place.shape) == 3:  # a convolution's kernel
        place = replace(place, shape=place.shape[::2])
    if module in ("attn_q", "attn_k") and model.architecture.interleaved_rope:
        heads = settings["attention.head_count" if module == "attn_q" else "attention.head_count_kv"]
        return replace(place, rows=paired_rows(place.shape[0], heads))
    if module.endswith("norm") and module != "ssm_norm" and model.family.norm_offset == 1:
        return replace(place, change="plus one")
    if ".linear_attn." not in place.ours or module == "ssm_norm":
        return place
    # transformers groups the value heads by key head. llama.cpp takes one value head from each group in turn.
    heads = np.arange(settings["ssm.time_step_rank"]).reshape(settings["ssm.group_count"], -1).T.ravel()
    if module == "ssm_out":
        return replace(place, column_runs=heads)
    rows = np.arange(place.shape[0])
    first = 2 * settings["ssm.group_count"] * settings["ssm.state_size"] if module in ("attn_qkv", "ssm_conv1d") else 0
    rows[first:] = rows[first:].reshape(len(heads), -1)[heads].ravel()
    return replace(place, rows=rows, change="minus exp" if module == "ssm_a" else None)


def _module(name: str) -> str:
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def _rank(name: str) -> tuple[int, int, bool]:
    module, block = _module(name), int(name.split(".")[1]) if name.startswith("blk.") else -1
    return block, ORDER.index(module) if module in ORDER else len(ORDER), name.endswith("bias")
