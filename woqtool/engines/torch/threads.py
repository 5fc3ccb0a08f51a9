"""How many threads torch computes on."""

import torch


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    # MKL sets its vector functions up at their first call. If two threads make that call at once, one of them may get
    # other values, and a model's first RoPE table is then unlike its second.
    torch.ones(1).cos()
