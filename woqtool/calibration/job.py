"""The job that a method is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from woqtool.calibration.network import Network
from woqtool.calibration.sensitivity import Observer, sweep
from woqtool.calibration.workspace import Workspace
from woqtool.quant.layer import Layer

HOLD_OUT_EVERY = 16  # One window in this many is held out.
MOST_HELD_OUT = 32
BATCH_TOKENS = 4096  # A GPU's batch has this many tokens. A CPU does best with one window, which stays in its caches.
SWEPT_TOKENS = 6144


@dataclass(frozen=True)
class Job:
    network: Network
    layers: Mapping[str, Layer]  # every layer that the file will quantize
    windows: Tensor  # [count, length] token ids
    workspace: Workspace  # for this file's own work
    shared: Workspace  # for the work that depends on no grid, which serves every file of the run
    seed: int
    by_block: bool  # whether a method that learns tunes one block at a time
    solves_ends: bool = False  # whether the head and the embedding are solved, rather than rounded plainly
    is_quick: bool = False  # whether to use no output Hessians, a short search and no held-out text
    bundled: int = 0  # how many of the last windows are woq's own text, which is never held out

    @property
    def blocks(self) -> list[list[str]]:
        """The names of the layers to solve in each block."""
        return [[name for name in names if name in self.layers] for names in self.network.linears]

    @property
    def ends(self) -> list[str]:
        """The names of the heads and embeddings to solve."""
        return [name for name, layer in self.layers.items() if self.solves_ends and layer.role != "linear"]

    @property
    def held_out(self) -> list[int]:
        """The windows that nothing is fitted to, spread evenly. A lone window is never held out."""
        total = len(self.windows) - self.bundled
        count = min(max(total // HOLD_OUT_EVERY, 1), MOST_HELD_OUT, 0 if self.is_quick else total - 1)
        return [(index + 1) * total // count - 1 for index in range(count)]

    @property
    def training(self) -> list[int]:
        return sorted(set(range(len(self.windows))) - set(self.held_out))

    @property
    def batch_size(self) -> int:
        return max(1, BATCH_TOKENS // self.windows.shape[1]) if self.network.products.on_device else 1

    def ids(self, window: int) -> Tensor:
        return self.windows[window : window + 1].to(self.network.device)

    def sweep(self, observers: Sequence[Observer], description: str, rounded: bool = False) -> None:
        """Sweeps about SWEPT_TOKENS tokens, spread evenly over the training windows."""
        training = self.training
        count = min(len(training), -(-SWEPT_TOKENS // self.windows.shape[1]))
        chosen = [training[index * len(training) // count] for index in range(count)]
        windows = {window: self.ids(window) for window in chosen}
        layers = self.layers if rounded else None
        sweep(self.network, windows, observers, description, self.seed, self.workspace, layers)


def combined(jobs: Sequence[Job]) -> Job:
    """Returns the job for what several files of one run share. It has every layer that any of them quantizes."""
    layers = {name: layer for job in jobs for name, layer in job.layers.items()}
    return replace(jobs[0], layers=layers, workspace=jobs[0].shared)
