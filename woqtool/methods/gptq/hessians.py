"""The Hessians that gptq takes from a sweep: of each linear's outputs, and of the head's and the embedding's inputs.

They wait in the workspace until their layer is solved, so memory stays flat in depth and a later attempt finds them.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from woqtool.calibration.job import Job
from woqtool.calibration.products import Gram
from woqtool.calibration.sensitivity import Effect, Observer
from woqtool.sources.site import Site
from woqtool.sources.tensors import to_numpy
from woqtool.storage.checkpoint.format import EXPERTS

# A layer gets an output Hessian if it has at most this many outputs, and at most this many for each input. Wider layers
# feed an activation function, which leaves their outputs' effects almost uncorrelated.
MOST_OUTPUTS = 8192
MOST_WIDENING = 3


def has_output_hessian(site: Site) -> bool:
    return site.n <= min(MOST_OUTPUTS, MOST_WIDENING * site.k) and EXPERTS not in site.name


def hessian_entry(name: str) -> str:
    return f"hessian {name}"


def hessian_observer(job: Job) -> Observer:
    """Returns an observer that saves an entry for each layer to be solved. No entry depends on a layer's grid."""
    network, sites = job.network, job.network.sites
    ends = {name: Effect(sites[name], network.products) for name in job.ends}
    grams: dict[str, Gram] = {}

    def add(name: str, x: Tensor, gradient: Tensor) -> None:
        if name in ends:
            ends[name].add(x, gradient)
        elif name in job.layers and has_output_hessian(sites[name]) and not job.is_quick:
            if name not in grams:
                grams[name] = Gram(sites[name].n, network.products)
            grams[name].add(functional.normalize(gradient, eps=1e-30))  # Unnormalized, a few tokens would dominate.

    def save(name: str, gram: Gram | None) -> None:
        arrays = {"hessian": to_numpy(gram.hessian().cpu()), "tokens": np.array([gram.tokens])} if gram else {}
        job.shared.save(hessian_entry(name), **arrays)

    def finish_block(index: int) -> None:
        for name in job.blocks[index]:
            has_enough_tokens = name in grams and 2 * grams[name].tokens >= sites[name].n
            save(name, grams.pop(name) if has_enough_tokens else None)
        grams.clear()
        for name in ends if index == 0 else ():
            save(name, ends[name].inputs)

    return Observer(add, finish_block, ends)


def load_hessian(job: Job, name: str) -> tuple[Tensor | None, int]:
    """Returns a layer's saved Hessian, if it has one, and the number of tokens that were summed."""
    if not (saved := job.shared.load(hessian_entry(name))):
        return None, 0
    return torch.tensor(saved["hessian"], device=job.network.device), int(saved["tokens"][0])
