"""Rounds a torch model's activations as a runtime may, to measure how much error that alone explains."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from woqtool.engines.torch.decoded_gguf import DecodedEngine
from woqtool.quant.gguf.types import F16, F32, FloatType, GgufType

INT8_BLOCK = 32  # the values that share a scale in an 8-bit KV cache, and in most 8-bit activations


def matrix_types(decoded: DecodedEngine) -> dict[str, GgufType]:
    """Returns the GGUF type of each module that multiplies by a matrix."""
    tensors, model = decoded.file.tensors, decoded.model
    kinds = {name: tensors[place.theirs].grid for place in decoded.places if place.is_matrix for name in place.layers}
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    return kinds | {head: tensors.get("output.weight", tensors["token_embd.weight"]).grid}


@contextmanager
def rounded_inputs(model: Any, kinds: Mapping[str, GgufType]) -> Iterator[None]:
    """Rounds each module's input as llama.cpp does for a matrix of that type."""

    def narrow(kind: GgufType, _: Any, arguments: tuple[Tensor]) -> Tensor:
        if not (x := arguments[0]).is_floating_point() or kind == F32:
            return x
        if isinstance(kind, FloatType):
            return x.to(torch.float16 if kind == F16 else torch.bfloat16).float()
        return _to_int8(x, kind.input_block)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if kind := kinds.get(name):
                hooks.enter_context(module.register_forward_pre_hook(partial(narrow, kind)))
        yield


class RoundedAttention(TorchFunctionMode):
    """Rounds queries, keys and values to 8 bits, as an 8-bit KV cache does. Eager attention is left as it is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            args = (*(_to_int8(x, INT8_BLOCK) for x in args[:3]), *args[3:])
        return func(*args, **kwargs or {})


def _to_int8(x: Tensor, block: int) -> Tensor:
    width = x.shape[-1]
    blocks = (functional.pad(x, (0, -width % block)) if width % block else x).unflatten(-1, (-1, block))
    steps = blocks.abs().amax(-1, keepdim=True) / 127 + 1e-30
    return (blocks / steps).round_().mul_(steps).flatten(-2)[..., :width]
