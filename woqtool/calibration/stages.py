"""Finds how a block uses its linears by watching it run once, so that no code depends on the model's family."""

from collections import Counter
from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from woqtool.calibration.network import Network
from woqtool.engines.torch.blocks import extra_outputs, main_output
from woqtool.storage.checkpoint.format import EXPERTS


@dataclass
class Stage:
    """Linears that read one input, such as Q, K and V."""

    names: list[str]
    bias: Tensor | None  # the first linear's bias
    gain: float = 0  # If it isn't 0, the block adds this multiple of the stage's output to the residual stream.
    # A module, such as the attention, whose output is this stage's. It is skipped once that output is known.
    owner: nn.Module | None = None
    owner_extras: int | None = None  # the count of the owner's other outputs, or None if it returns no tuple


@dataclass
class Anatomy:
    stages: list[Stage] = field(default_factory=list)  # in the order that they run
    irregular: list[str] = field(default_factory=list)  # linears that don't see each token exactly once

    def stages_for(self, layers: Container[str]) -> list[Stage]:
        """Returns the stages that have one of these layers, or that add to the residual stream."""
        return [stage for stage in self.stages if stage.gain or any(name in layers for name in stage.names)]


def dissect(network: Network, index: int, hidden: Tensor) -> Anatomy:
    names, prefix = network.linears[index], network.blocks.prefixes[index]
    calls: list[tuple[str, Tensor | None, bool, int]] = []  # name, bias, whether the input is new, and tokens
    outputs: dict[str, Tensor] = {}
    parents: dict[str, Any] = {}
    latest = hidden

    def watch(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal latest
        calls.append((name, bias, not calls or latest.shape != x.shape or not torch.equal(latest, x), len(x)))
        latest, out = x, network.apply(name, x, bias)
        if hidden.ndim == 3 and out.shape == hidden.shape[1:]:
            outputs[name] = out.clone()
        return out

    def note_parent(name: str, _: Any, __: Any, output: Any) -> None:
        parents[name] = (main_output(output), extra_outputs(output))

    with ExitStack() as hooks, network.using({}, watch):
        for parent in {name.rpartition(".")[0] for name in names} - {prefix.rstrip(".")} if prefix else ():
            module = network.model.get_submodule(parent)
            hooks.enter_context(module.register_forward_hook(partial(note_parent, parent)))
        result = network.blocks.run(index, hidden)

    counts = Counter(name for name, *_ in calls)
    called_once = {name for name, _, _, rows in calls if counts[name] == 1 and rows == hidden.shape[1]}
    regular = {name for name in names if name in called_once and EXPERTS not in name}
    anatomy = Anatomy(irregular=[name for name in names if name not in regular])
    continues = False
    for name, bias, new_input, _ in calls:
        if name in regular and continues and not new_input:
            anatomy.stages[-1].names.append(name)
        elif name in regular:
            anatomy.stages.append(Stage([name], bias))
        continues = name in regular
    if not anatomy.irregular:
        _find_gains(anatomy.stages, outputs, hidden, result)
    for position, stage in enumerate(anatomy.stages):
        parent = stage.names[0].rpartition(".")[0]
        later = [name for other in anatomy.stages[position + 1 :] for name in other.names]
        value, extras = parents.get(parent, (None, None))
        alone = stage.gain and not any(name.startswith(f"{parent}.") for name in later)
        if alone and isinstance(value, Tensor) and torch.equal(value, outputs[stage.names[0]][None]):
            stage.owner, stage.owner_extras = network.model.get_submodule(parent), extras
    return anatomy


def takes_batches(network: Network, index: int, anatomy: Anatomy, hidden: Tensor) -> bool:
    """Whether a batch gives its last window the same values as alone. A mask or a bias may fit only one window."""
    firsts = {stage.names[0] for stage in anatomy.stages}

    def run(windows: Tensor) -> list[Tensor]:
        seen = []

        def watch(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
            if name in firsts:
                seen.append(x[-hidden.shape[1] :])
            return network.apply(name, x, bias)

        with network.using({}, watch):
            out = network.blocks.run(index, windows)
        return [*seen, out[-1]]

    try:
        pairs = list(zip(run(hidden), run(hidden[-1:]), strict=True))
    except (RuntimeError, ValueError):
        return False
    return all((batched - alone).norm() <= 1e-3 * alone.norm() for batched, alone in pairs)


def _find_gains(stages: list[Stage], outputs: dict[str, Tensor], before: Tensor, after: Tensor) -> None:
    """Sets the stages' gains by least squares. A block that normalizes a sum or an output gets none."""
    candidates = [stage for stage in stages if len(stage.names) == 1 and stage.names[0] in outputs]
    if not candidates or before.shape != after.shape:
        return
    sizes = after[0].cpu().double().norm(dim=1, keepdim=True) + 1e-30
    parts = [after[0] - before[0], *(outputs[stage.names[0]] for stage in candidates)]
    change, *columns = ((part.cpu().double() / sizes).flatten() for part in parts)
    terms = torch.stack(columns, dim=1)
    if not (terms.isfinite().all() and change.isfinite().all()):
        return
    gains = (torch.linalg.pinv(terms.T @ terms) @ (terms.T @ change)).round(decimals=4)
    if (terms @ gains - change).norm() < 1e-3 * change.norm():
        for stage, gain in zip(candidates, gains.tolist(), strict=True):
            stage.gain = gain if abs(gain) > 1e-2 else 0
