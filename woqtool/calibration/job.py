"""What a method is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from woqtool.calibration.network import Network
from woqtool.calibration.workspace import Workspace
from woqtool.quant.grid import Weight
from woqtool.quant.layer import Layer

# A reader for each layer that was solved. The others get plain rounding.
Solution = Mapping[str, Callable[[], Weight]]

HOLD_OUT_EVERY = 16  # one window in so many
MOST_HELD_OUT = 32
BATCH_TOKENS = 4096  # on a GPU. A CPU does best with one window, which stays in its caches


@dataclass(frozen=True)
class Job:
    network: Network
    layers: Mapping[str, Layer]  # all that the file will quantize
    windows: Tensor  # [count, length] token ids
    workspace: Workspace
    seed: int
    by_block: bool  # for a method that learns
    solves_ends: bool = False  # the head and the embedding, which are otherwise rounded plainly
    is_quick: bool = False  # the outputs' effects are not measured, the search is short, and no text is held out

    @property
    def held_out(self) -> list[int]:
        """The windows that nothing is fitted to, spread evenly. A lone window is not spared."""
        total = len(self.windows)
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
