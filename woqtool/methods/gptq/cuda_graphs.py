"""Launches a function's many small CUDA kernels as one graph. Python takes longer to launch each than it runs."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

Function = Callable[..., tuple[Tensor, ...]]


def replay(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Returns `function(*tensors)`. The function must change no argument, and never read a value on the host."""
    if not tensors[0].is_cuda:
        return function(*tensors)
    graph, inputs, outputs = _record(function, tensors[0].device, tuple(tensor.shape for tensor in tensors))
    for recorded, tensor in zip(inputs, tensors, strict=True):
        recorded.copy_(tensor)
    graph.replay()
    return tuple(output.clone() for output in outputs)


@lru_cache(maxsize=32)
def _record(
    function: Function, device: torch.device, shapes: tuple[torch.Size, ...]
) -> tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]:
    graph, inputs = torch.cuda.CUDAGraph(), [torch.ones(shape, device=device) for shape in shapes]
    function(*inputs)  # This is a warm-up, since a library can't initialize while a graph is recorded.
    with torch.cuda.graph(graph):
        outputs = function(*inputs)
    return graph, inputs, outputs
