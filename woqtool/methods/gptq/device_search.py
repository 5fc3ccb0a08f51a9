"""The search for codes on woq's own grids, in torch for a GPU. The CPU's version is kernels/solve/search_panel.h.

All rows and all trials are searched in parallel. Codes are held as code - zero.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import product

import torch
from torch import Tensor

from woqtool.methods.tensor_grids import Feedback, storable
from woqtool.quant.scheme import TRIALS_AND_SWEEPS, Scheme
from woqtool.quant.weight import QuantizedWeight, from_codes

SHRINKS = 10
RUN_ELEMENTS = 1 << 24  # the most elements of a weight, or of a group's candidates, that are held at once
COLUMNS_PER_MOVE = 32  # A pass of `improve` moves at most one code for this many columns, plus one.

Function = Callable[..., tuple[Tensor, ...]]


def device_search(weights: Tensor, scheme: Scheme, feedback: Feedback, quick: bool) -> QuantizedWeight:
    trials, sweeps = TRIALS_AND_SWEEPS["quick" if quick else "full"]
    k, search = weights.shape[1], _group_search(scheme.bits, scheme.scale_dtype, scheme.code_range, trials)
    size = min(scheme.group_size, k)
    run = max(1, RUN_ELEMENTS // max(k, 2 * trials * size))
    runs = [_search_rows(rows, size, search, feedback, sweeps) for rows in weights.split(run)]
    return from_codes(scheme, *(torch.cat(parts).cpu().numpy() for parts in zip(*runs, strict=True)))


def _search_rows(
    weights: Tensor, size: int, search: "GroupSearch", feedback: Feedback, sweeps: int
) -> tuple[Tensor, Tensor, Tensor]:
    order, shares, hessian = feedback.order, feedback.shares, feedback.hessian
    ordered = weights[:, order]
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    scales, zeros = weights.new_empty(2, len(weights), -(-weights.shape[1] // size), 1)
    start = 0
    for group in (order.cpu() // size).unique_consecutive().tolist():  # The order keeps each group whole.
        steps = slice(start, start + min(size, len(order) - group * size))
        start = steps.stop
        shifts = errors[:, : steps.start] @ shares[steps, : steps.start].T
        own = shares[steps, steps]
        values = ordered[:, steps] + torch.linalg.solve_triangular(own.T, shifts, upper=True, left=False)
        codes[:, steps], scales[:, group], zeros[:, group] = _replay(search.round, values, own, feedback.pivots[steps])
        errors[:, steps] = ordered[:, steps] - codes[:, steps] * scales[:, group]
    places = order.argsort()
    parts = list(codes[:, places].split(size, dim=1))
    if sweeps:
        slopes = errors[:, places] @ hessian
        for _, group in product(range(sweeps), range(len(parts))):
            columns = slice(group * size, (group + 1) * size)
            state = (parts[group], scales[:, group], zeros[:, group], slopes[:, columns])
            parts[group], scales[:, group], changes = _replay(search.improve, *state, hessian[columns, columns])
            slopes.addmm_(changes, hessian[columns], alpha=-1)
    codes = torch.cat([part + zeros[:, group] for group, part in enumerate(parts)], dim=1)
    return codes.byte(), scales[..., 0], zeros[..., 0].byte()


class GroupSearch:
    """Searches one group of each row: values and codes are [rows, size], and scales and zero points [rows, 1]."""

    def __init__(self, bits: int, scale_dtype: str, kind: str, trials: int) -> None:
        self._scale_dtype, self._kind, self._trials = scale_dtype, kind, trials
        self._top, self._bottom = 2**bits - 1, int(kind == "restricted")

    def round(self, values: Tensor, shares: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs GPTQ on each trial's grid and refits its scale. Returns the best codes, scales and zero points."""
        scales, zeros = self._choose_grids(values, pivots)
        codes = self._round_in_order((values / scales).flatten(0, 1), zeros.flatten(), shares).view(-1, *values.shape)
        aims, found = values @ shares.T, codes @ shares.T
        left = aims - found * scales
        scales = self._refit(scales, *((found * part * pivots).sum(2, keepdim=True) for part in (left, found)))
        best = ((aims - found * scales).square_() * pivots).sum(2, keepdim=True).argmin(0, keepdim=True)
        codes, scales, zeros = (part.take_along_dim(best, 0)[0] for part in (codes, scales, zeros))
        return codes, scales, zeros

    def improve(
        self, codes: Tensor, scales: Tensor, zeros: Tensor, slopes: Tensor, hessian: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Refits the scale, and makes each row's best moves. `slopes` is the rows' errors times the whole Hessian.
        Returns the codes, the scales and the change in their values, which never raises the loss."""
        before, pull, curvatures = codes * scales, codes @ hessian, hessian.diagonal()
        refitted = self._refit(scales, *((codes * part).sum(1, keepdim=True) for part in (slopes, pull)))
        slopes = slopes + (scales - refitted) * pull
        for _ in range(codes.shape[1] // COLUMNS_PER_MOVE + 1):
            moves = self._nearest(codes + slopes / curvatures / refitted, zeros) - codes
            changes = moves * refitted
            places = (changes * (2 * slopes - changes * curvatures)).argmax(1, keepdim=True)
            codes = codes.scatter_add(1, places, moves.gather(1, places))
            slopes -= changes.gather(1, places) * hessian[places[:, 0]]
        return codes, refitted, codes * refitted - before

    def _nearest(self, steps: Tensor, zeros: Tensor) -> Tensor:
        return steps.clamp(self._bottom - zeros, self._top - zeros).round_()

    def _refit(self, scales: Tensor, slopes: Tensor, curvatures: Tensor) -> Tensor:
        ratios = (1 + slopes / curvatures / scales).where(curvatures > 0, 1).clamp(0.5, 2)
        return storable(scales * ratios, self._scale_dtype)

    def _plain_grids(self, values: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Returns plain rounding's scales and zero points: for the two nearest zero points, or for both signs."""
        above, below = ((sign * values).amax(1, keepdim=True).clamp(min=0) for sign in (1, -1))
        top, half = self._top, (self._top + 1) // 2
        if self._kind == "asym":
            lower = (below / (above + below) * top).nan_to_num().floor()
            return [(above + below) / top] * 2, [lower, (lower + 1).clamp(max=top)]
        zeros = torch.full_like(above, half)
        if self._kind == "restricted":
            return [above.maximum(below) / (half - 1)], [zeros]
        extreme = below.where(below >= above, -above)
        return [extreme / half, -extreme / (half - 1)], [zeros] * 2

    def _choose_grids(self, values: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns scales and zero points, [trials, rows, 1]. Each trial shrinks the plain grids by other factors."""
        plain, zeros = (torch.stack(sides)[:, None] for sides in self._plain_grids(values))
        reach = min(0.6, 3 / (self._top + 1)) * (1.4 if values.shape[1] > 256 else 1)
        phases = torch.arange(self._trials, device=values.device).view(-1, 1, 1) / self._trials
        shrinks = torch.arange(SHRINKS, device=values.device).view(-1, 1, 1, 1, 1)
        scales = storable(plain * (1 + reach * (phases - shrinks) / SHRINKS), self._scale_dtype)
        parts = scales.split(max(1, RUN_ELEMENTS // (2 * self._trials * values.numel())))
        losses = torch.cat([(values - self._nearest(values / part, zeros) * part).square_() @ pivots for part in parts])
        best = losses.flatten(0, 1).argmin(0)[None, ..., None]
        scales, zeros = (part.flatten(0, 1).gather(0, best)[0] for part in (scales, zeros.expand_as(scales)))
        return scales, zeros

    def _round_in_order(self, steps: Tensor, zeros: Tensor, shares: Tensor) -> Tensor:
        """Rounds the columns in turn with error feedback. On a GPU, the kernel launches per column decide the time."""
        codes, errors = (steps.T.clone(memory_format=torch.contiguous_format) for _ in range(2))
        lowest, highest = self._bottom - zeros, self._top - zeros
        for column, code in enumerate(codes):
            code.addmv_(errors[:column].T, shares[column, :column]).clamp_(lowest, highest).round_()
            errors[column].sub_(code)
        return codes.T


_group_search = cache(GroupSearch)  # A CUDA graph is recorded for one object's method, so objects are reused.


def _replay(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Returns `function(*tensors)`, run as one CUDA graph: Python takes longer to launch a small kernel than it runs.
    The function must change no argument, and never read a value on the host."""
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
