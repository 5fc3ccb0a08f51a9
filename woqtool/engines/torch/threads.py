"""How many threads torch computes on."""

import torch


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    # MKL initializes its vector functions at their first call. If two threads make that call at once, one of them may
    # get slightly different values, and a model's first RoPE table then differs from its second.
    torch.ones(1).cos()
