"""The search for codes on woq's own grids in torch, for a GPU. kernels/solve/search_panel.h is the CPU's.

All rows and all trials go side by side. Codes are held as code - zero.
"""

import torch
from torch import Tensor

from woqtool.methods.gptq.feedback import Feedback
from woqtool.methods.tensor_grids import grouped, storable
from woqtool.quant.scheme import Scheme

SHRINKS = 10
BLOCK = 128  # columns whose feedback from all earlier blocks is one product
RUN_ELEMENTS = 1 << 24  # of a weight at a time
COLUMNS_PER_MOVE = 32  # a sweep moves at most one code in so many


class DeviceSearch:
    def __init__(self, scheme: Scheme, sym_range: str, feedback: Feedback) -> None:
        self._scheme, self._feedback = scheme, feedback
        self._kind = sym_range if scheme.symmetric else "asym"
        self._top, self._bottom = 2**scheme.bits - 1, int(self._kind == "restricted")
        self._k = len(feedback.order)
        self._size = min(scheme.group_size, self._k)

    def search(self, weights: Tensor, trials: int, sweeps: int) -> list[Tensor]:
        """The codes, the scales and the zero points."""
        runs = [self._search_rows(rows, trials, sweeps) for rows in weights.split(max(1, RUN_ELEMENTS // self._k))]
        return [torch.cat(parts) for parts in zip(*runs, strict=True)]

    def _search_rows(self, weights: Tensor, trials: int, sweeps: int) -> tuple[Tensor, Tensor, Tensor]:
        scales, zeros = self._choose_grids(weights, trials)
        codes, losses = self._round_in_order(weights.repeat(trials, 1), scales, zeros)
        best = losses.view(trials, -1).argmin(0) * len(weights) + torch.arange(len(weights), device=weights.device)
        codes, scales, zeros = codes[best], scales[best], zeros[best]
        for _ in range(sweeps):
            slopes = (weights - codes * self._spread(scales)) @ self._feedback.hessian
            self._refit_scales(codes, scales, slopes)
            self._move_codes(codes, self._spread(scales), self._spread(zeros), slopes)
        return (codes + self._spread(zeros)).byte(), scales, zeros.byte()

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self._size, dim=1)[:, : self._k]

    def _nearest(self, steps: Tensor, zeros: Tensor) -> Tensor:
        return steps.clamp(self._bottom - zeros, self._top - zeros).round_()

    def _plain_grids(self, groups: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Plain rounding's scales and zero points: with each of the two nearest zero points, or with both signs."""
        above, below, top = groups.amax(2).clamp(min=0), -groups.amin(2).clamp(max=0), self._top
        if self._kind == "asym":
            lower = (below / (above + below) * top).nan_to_num().floor()
            return [((above + below) / top, (lower + side).clamp(max=top)) for side in (0, 1)]
        half = (top + 1) // 2
        zeros = torch.full_like(above, half)
        if self._kind == "restricted":
            return [(above.maximum(below) / (half - 1), zeros)]
        extreme = below.where(below >= above, -above)
        return [(extreme / half, zeros), (-extreme / (half - 1), zeros)]

    def _choose_grids(self, weights: Tensor, trials: int) -> tuple[Tensor, Tensor]:
        """Scales and zero points, [trials * rows, groups]. Each trial shrinks the plain grids by other factors."""
        groups = grouped(weights, self._size)
        importance = grouped(self._feedback.pivots[self._feedback.order.argsort()][None], self._size)
        reach = min(0.6, 3 / (self._top + 1)) * (1.4 if self._size > 256 else 1)
        phases = torch.arange(trials, device=weights.device).view(-1, 1, 1) / trials
        candidates = []
        for plain, zeros in self._plain_grids(groups):
            for shrink in range(SHRINKS):
                scales = storable(plain * (1 + reach * (phases - shrink) / SHRINKS), self._scheme.scale_dtype)
                errors = groups - self._nearest(groups / scales[..., None], zeros[..., None]) * scales[..., None]
                candidates.append(((errors.square_() * importance).sum(3), scales, zeros.expand_as(scales)))
        losses, scales, zeros = (torch.stack(part).flatten(1, 2) for part in zip(*candidates, strict=True))
        best = losses.argmin(0, keepdim=True)
        return scales.gather(0, best)[0], zeros.gather(0, best)[0]

    def _round_in_order(self, weights: Tensor, scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """GPTQ. Returns the codes, and each row's loss. A GPU's time goes by the count of calls for each column."""
        order, shares = self._feedback.order, self._feedback.shares
        columns = weights.T[order]
        codes, errors = torch.empty_like(columns), torch.empty_like(columns)
        grids = list(
            zip(*(part.T.contiguous() for part in (scales, self._bottom - zeros, self._top - zeros)), strict=True)
        )
        groups = (order // self._size).cpu().tolist()
        for start in range(0, self._k, BLOCK):
            block = slice(start, start + BLOCK)
            targets = columns[block].addmm(shares[block, :start], errors[:start])
            for step, target in enumerate(targets, start):
                scale, lowest, highest = grids[groups[step]]
                target.addmv_(errors[start:step].T, shares[step, start:step])
                codes[step] = target.div_(scale).clamp_(lowest, highest).round_()
                errors[step] = columns[step].addcmul(target, scale, value=-1)
        return codes[order.argsort()].T, self._feedback.pivots @ (shares @ errors).square_()

    def _refit_scales(self, codes: Tensor, scales: Tensor, slopes: Tensor) -> None:
        """`slopes` is (weights - values) @ hessian. This and the next keep that true, and never raise the loss."""
        for group in range(scales.shape[1]):
            own = slice(group * self._size, (group + 1) * self._size)
            pull, scale = codes[:, own] @ self._feedback.hessian[own], scales[:, group]
            slope, curvature = ((codes[:, own] * part[:, own]).sum(1) for part in (slopes, pull))
            ratio = (1 + slope / curvature / scale).where(curvature > 0, 1).clamp(0.5, 2)
            refitted = storable(scale * ratio, self._scheme.scale_dtype)
            slopes.addcmul_((scale - refitted)[:, None], pull)
            scales[:, group] = refitted

    def _move_codes(self, codes: Tensor, scales: Tensor, zeros: Tensor, slopes: Tensor) -> None:
        """Each row makes its best move, and again: far fewer calls than one for each column."""
        hessian = self._feedback.hessian
        curvatures = hessian.diagonal()
        for _ in range(-(-self._k // COLUMNS_PER_MOVE)):
            moves = self._nearest(codes + slopes / curvatures / scales, zeros) - codes
            changes = moves * scales
            gains, places = (changes * (2 * slopes - changes * curvatures)).max(dim=1, keepdim=True)
            if not (gains > 0).any():
                return
            codes.scatter_add_(1, places, moves.gather(1, places) * (gains > 0))
            slopes -= changes.gather(1, places) * (gains > 0) * hessian[places[:, 0]]
