"""Each healthy layer's share of the loss."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from woqtool.audit.finding import HealthyLayer
from woqtool.audit.probe import LossEstimate, probe
from woqtool.engines.choice import load_float_engine
from woqtool.engines.interface import Engine
from woqtool.evaluation.divergence import Passage, Reference, measure
from woqtool.quant.grid import Rows
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel


class Ranking:
    """Layers are fed the float model's activations, so a fault in one never spills into the next one's verdict."""

    def __init__(self, source: SourceModel) -> None:
        self._source = source
        self._uses, self._windows = probe(source)
        self._losses = {name: LossEstimate(uses) for name, uses in self._uses.items()}
        self._healthy: list[tuple[str, float, float]] = []

    def inputs(self, site: str) -> NDArray[np.float32] | None:
        """Real activations. An embedding has none, nor has a layer that the text never reaches."""
        real = [use.inputs for use in self._uses.pop(site) if use.inputs.is_floating_point() and len(use.inputs)]
        return real[0].numpy() if real else None

    def add(self, site: str, rows: Rows, source: NDArray[np.float32], error: NDArray[np.float32]) -> None:
        self._losses[site].add(rows, source, error)

    def keep(self, sites: Sequence[str], name: str, relative_error: float) -> None:
        """For a healthy tensor, under its name in the file. If two hold these sites, the first gets the loss."""
        loss = sum(self._losses.pop(site).total for site in sites if site in self._losses)
        self._healthy.append((name, relative_error, loss / sum(map(len, self._windows))))

    def layers(self, engine: Engine | None, options: RuntimeOptions) -> list[HealthyLayer]:
        """The estimates are of each layer alone and to second order, so their sum can be far from the whole. They
        are scaled to what the engine measures, if there is one that is sound."""
        whole = estimated = sum(kl for _, _, kl in self._healthy) or 1
        if engine:
            reference = Reference(load_float_engine(self._source, options, batches_only=True))
            passages = [Passage(window, window, len(window)) for window in self._windows]
            whole = float(measure("Measuring", passages, engine, reference, None).kl.mean())
        ranked = [
            HealthyLayer(name, error, whole * kl / estimated, kl / estimated) for name, error, kl in self._healthy
        ]
        return sorted(ranked, key=lambda layer: -layer.share)
