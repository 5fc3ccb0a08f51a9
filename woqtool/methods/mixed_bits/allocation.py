"""Chooses a grid for each layer, such as a width or a GGUF type, so that the total cost is least within a budget."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from woqtool.quant.layer import Layer

BUDGET_STEPS = 1 << 16  # the most columns of the knapsack's table

Choices = Mapping[str, Sequence[Layer]]  # each layer on every grid that it may take, from the smallest
Costs = Mapping[str, Sequence[float]]  # the loss that each of those choices would add


def allocate(choices: Choices, costs: Costs, budget: int, sharing_key: Callable[[str], Hashable]) -> list[Layer]:
    """Returns the best choices within `budget` bytes, which must hold the smallest. `costs` may lack some layers."""
    groups: dict[Hashable, list[str]] = {}
    for name in choices:
        groups.setdefault(sharing_key(name), []).append(name)

    # A layer that was never measured gets a typical cost, since a cost of 0 would give it the smallest grid.
    ratios = [np.divide(costs[name], _guess(choices[name])).mean() for name in costs]
    typical = float(np.median(ratios)) if ratios else 1

    def table(values: Mapping[str, Sequence[float]]) -> np.ndarray:
        width = max(map(len, choices.values()))
        rows = [np.sum([values[name] for name in names], axis=0) for names in groups.values()]
        return np.array([np.pad(row, (0, width - len(row)), "edge") for row in rows])

    losses = table({name: costs.get(name) or [typical * x for x in _guess(own)] for name, own in choices.items()})
    sizes = table({name: [layer.nbytes for layer in own] for name, own in choices.items()})
    picks = _knapsack(sizes - sizes[:, :1], losses, min(budget, sizes[:, -1].sum()) - sizes[:, 0].sum())
    chosen = {name: index for names, index in zip(groups.values(), picks, strict=True) for name in names}
    return [own[chosen[name]] for name, own in choices.items()]


def _guess(choices: Sequence[Layer]) -> list[float]:
    """Returns costs from size alone: each bit quarters the squared error."""
    return [layer.n * layer.k * 4.0 ** (-8 * layer.nbytes / (layer.n * layer.k)) for layer in choices]


def _knapsack(sizes: np.ndarray, losses: np.ndarray, budget: int) -> list[int]:
    """Returns the best option of each row. A row's sizes must rise from 0. Sizes are rounded up to fit the budget in
    BUDGET_STEPS columns, and the bytes that this leaves over are then spent greedily."""
    unit = max(int(np.gcd.reduce(sizes, axis=None)), -(-budget // BUDGET_STEPS), 1)
    steps, capacity = -(-sizes // unit), budget // unit
    least, picks = np.zeros(capacity + 1), []
    for row_steps, row_losses in zip(steps, losses, strict=True):
        options = np.full((len(row_steps), capacity + 1), np.inf)
        for option, (step, loss) in enumerate(zip(row_steps, row_losses, strict=True)):
            if step <= capacity:
                options[option, step:] = least[: capacity + 1 - step] + loss
        least = options.min(axis=0)
        picks.append(options.argmin(axis=0).astype(np.uint8))
    choice = np.zeros(len(sizes), int)
    for row in reversed(range(len(sizes))):
        choice[row] = picks[row][capacity]
        capacity -= steps[row, choice[row]]
    every = np.arange(len(sizes))
    while True:
        growth = sizes - sizes[every, choice, None]
        gains = losses[every, choice, None] - losses
        fits = (growth > 0) & (gains >= 0) & (growth <= budget - sizes[every, choice].sum())
        if not fits.any():
            return choice.tolist()
        worth = np.where(fits, gains / np.maximum(growth, 1), -np.inf)
        row, option = divmod(int(worth.argmax()), sizes.shape[1])
        choice[row] = option
