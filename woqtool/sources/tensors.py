"""Conversions between NumPy arrays and torch tensors that make no copy, for bfloat16 too."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.quant.floats import BF16


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.numpy()
