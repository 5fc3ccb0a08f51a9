"""The block for multi-token prediction (MTP), with which llama.cpp guesses tokens ahead.

transformers doesn't load it. It is laid out like the model's own attention blocks, and is numbered after them.
It gets a GGUF of its own, with the embedding and the head, since Ollama 0.24 refuses a model's file that has it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from woqtool.base.errors import Unsupported
from woqtool.families.row import Settings
from woqtool.storage.gguf.names import Place
from woqtool.storage.gguf.settings import GgufModel

PREFIX = "mtp."
NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}

Shapes = Mapping[str, tuple[int, ...]]


def file_places(model: GgufModel, placed: Sequence[Place], stored: Shapes) -> list[Place]:
    """Returns the places of that file. `placed` has those of the model, and `stored` are the block's tensors.
    Raises Unsupported, naming a tensor, if the block is not as llama.cpp needs it."""
    block, width = f"blk.{model.settings['block_count']}.", model.settings["embedding_length"]
    like = next(place.theirs for place in placed if ".attn_q." in place.theirs).partition("attn_q")[0]
    found = [
        replace(
            place,
            ours=re.sub(r"^.*?\.layers\.\d+\.", f"{PREFIX}layers.0.", place.ours),
            theirs=place.theirs.replace(like, block),
        )
        for place in placed
        if place.theirs.startswith(like)
    ]
    found = [_from_separate_experts(place) if place.experts and place.ours not in stored else place for place in found]
    found.append(Place(f"{PREFIX}fc.weight", f"{block}nextn.eh_proj.weight", (width, 2 * width)))
    for ours, theirs in NORMS.items():
        found.append(Place(f"{PREFIX}{ours}.weight", f"{block}nextn.{theirs}.weight", (width,), change="plus one"))
    needed = {name: shape for place in found for name, shape in _source_shapes(place).items()}
    if misfits := sorted(name for name in {*needed, *stored} if needed.get(name) != stored.get(name)):
        raise Unsupported(misfits[0])
    return [place for place in placed if not place.theirs.startswith("blk.")] + found


def with_mtp(settings: Settings) -> Settings:
    """Returns a model's keys with the block counted among its own."""
    return {
        **settings,
        "block_count": settings["block_count"] + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [*settings["attention.recurrent_layers"], False],
    }


def _from_separate_experts(stack: Place) -> Place:
    part = stack.theirs.split(".")[2].removeprefix("ffn_").removesuffix("_exps")
    owner = stack.ours.rpartition(".")[0]
    return replace(stack, rows=None, parts=tuple(f"{owner}.{expert}.{part}_proj" for expert in range(stack.experts)))


def _source_shapes(place: Place) -> dict[str, tuple[int, ...]]:
    if place.parts:
        return {f"{module}.weight": place.shape[1:] for module in place.parts}
    if place.experts and place.rows is not None:  # The gate and up projections share a stack.
        return {place.ours: (place.experts, 2 * place.shape[1], place.shape[2])}
    return {place.ours: place.shape}
