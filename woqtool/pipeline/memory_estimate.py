"""Rough sizes of a calibrated run, in bytes, from the model's shapes alone. The factors are counts of fp32 copies."""

import re
from collections import defaultdict
from collections.abc import Sequence

from woqtool.calibration.job import BATCH_TOKENS, SWEPT_TOKENS
from woqtool.methods.gptq.device_search import RUN_ELEMENTS
from woqtool.methods.gptq.hessians import has_output_hessian
from woqtool.sources.source import SourceModel


class MemoryEstimate:
    def __init__(
        self, source: SourceModel, file_sizes: Sequence[int], windows: int, length: int, apart: bool = True
    ) -> None:
        """`file_sizes` are those of the files to make. `apart` is whether the blocks can be run one at a time."""
        sites = source.structure.sites.values()
        linears = [site for site in sites if site.role == "linear"]
        blocks = defaultdict(list)
        for site in linears:
            blocks[tuple(re.findall(r"\.\d+\.", site.name)[:1])].append(site)
        head, hidden = source.structure.head.weight.shape
        widest = max((site.k for site in linears), default=hidden)
        weights = [sum(site.n * site.k for site in block) for block in blocks.values()] or [0]
        widths = [sum(site.k + 2 * site.n for site in block) for block in blocks.values()] or [0]
        output_hessians = sum(site.n**2 for site in linears if has_output_hessian(site))
        self._stream = 4 * windows * length * hidden
        self._files = len(file_sizes)
        self._widest_stream = 4 * windows * length * widest
        if not apart:  # The float model's input to every layer, and every layer's Hessians, are kept at once.
            self._widest_stream = 2 * windows * length * sum(site.k for site in linears)
        self._saved = 2 * sum(file_sizes) + 4 * output_hessians
        self._swept = 4 * min(SWEPT_TOKENS + length, windows * length) * hidden * (len(blocks) + 1)
        largest = max((site.n * site.k for site in linears), default=0)
        # With a GPU, the host still holds one weight and its Hessians, for the search on GGUF's grids.
        self.search: int = 4 * (3 * largest + 2 * widest**2)
        # A GPU needs this much more than a CPU, for a batch of windows or for `device_search`.
        self.on_device: int = 4 * max(BATCH_TOKENS * max(widths), 48 * min(largest, RUN_ELEMENTS))
        self.block: int = 4 * (2 * max(weights) + 6 * widest**2 + length * max(widths) + head * hidden)
        if not apart:
            self.block += 4 * (length * sum(widths) + output_hessians)
        self.whole_model: int = self.block + 10 * sum(weights) + 4 * length * sum(widths)

    def disk(self, memory: int) -> int:
        """Returns the disk space that the run needs if `memory` bytes of activations may stay in memory."""
        spilled = max(0, (7 + self._files) * self._stream + self._widest_stream - memory)
        return self._saved + max(self._swept, 2 * (1 + self._files) * self._stream + spilled)
