"""`woq diagnose`: the audit, on real activations, and a ranking of the healthy layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.checkpoint.format import Layer
from woqtool.checkpoint.reader import Checkpoint
from woqtool.evaluation.diagnosis.audit import audit
from woqtool.evaluation.diagnosis.finding import Finding
from woqtool.evaluation.diagnosis.probe import LossEstimate, probe
from woqtool.evaluation.diagnosis.weights import sampled_error
from woqtool.evaluation.divergence import Passage, Reference, measure
from woqtool.models.engines import load_checkpoint_engine, load_float_engine, native_config
from woqtool.models.loading import require_fit
from woqtool.models.source import SourceModel
from woqtool.runtime.options import RuntimeOptions

PROFILE_ROWS = 64


@dataclass(frozen=True)
class HealthyLayer:
    layer: str
    weight_error: float  # relative to the source's size
    kl: float  # in nats a token: its share of the checkpoint's
    share: float


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    ranking: list[HealthyLayer]  # the costliest first
    runtime: dict[str, Any]


class _Ranking:
    """Layers are fed the float model's activations, so a fault in one never spills into the next one's verdict."""

    def __init__(self, source: SourceModel) -> None:
        self._uses, self.windows = probe(source)
        self._losses = {name: LossEstimate(uses) for name, uses in self._uses.items()}
        self.healthy: list[tuple[str, float, float]] = []

    def inputs(self, layer: Layer) -> NDArray[np.float32] | None:
        """An embedding has none, nor has a layer that the text never reaches."""
        real = [use.inputs for use in self._uses.pop(layer.name) if use.inputs.is_floating_point() and len(use.inputs)]
        return real[0].numpy() if real else None

    def add(self, layer: Layer, rows: slice, source: NDArray[np.float32], error: NDArray[np.float32]) -> None:
        self._losses[layer.name].add(rows, source, error)

    def finish(self, layer: Layer, relative_error: float, healthy: bool) -> None:
        loss = self._losses.pop(layer.name).total / sum(map(len, self.windows))
        if healthy:
            self.healthy.append((layer.name, relative_error, loss))


def diagnose(checkpoint: Checkpoint, source: SourceModel, options: RuntimeOptions) -> Diagnosis:
    runtime = options.resolve()
    torch.set_num_threads(runtime.threads)
    require_fit(checkpoint, source.structure)
    losses = _Ranking(source)
    findings = audit(checkpoint, source, options, losses)
    estimated = sum(kl for _, _, kl in losses.healthy) or 1
    # The estimates are of each layer alone and to second order, so their sum can be far from the whole.
    whole = estimated if findings else _measured_kl(checkpoint, source, options, losses.windows)
    ranking = [HealthyLayer(name, error, whole * kl / estimated, kl / estimated) for name, error, kl in losses.healthy]
    return Diagnosis(
        findings,
        sorted(ranking, key=lambda layer: -layer.share),
        {"engine": "native" if native_config(checkpoint, options) else "torch"} | runtime.facts(),
    )


def _measured_kl(
    checkpoint: Checkpoint, source: SourceModel, options: RuntimeOptions, windows: list[list[int]]
) -> float:
    reference = Reference(load_float_engine(source, options, batches_only=True))
    passages = [Passage(window, window, len(window)) for window in windows]
    return float(measure("Measuring", passages, load_checkpoint_engine(checkpoint, options), reference, None).kl.mean())


def error_profile(checkpoint: Checkpoint, source: SourceModel) -> dict[str, float]:
    """Each layer's relative distance from its source, from a sample of rows: cheap enough for every report."""
    require_fit(checkpoint, source.structure)
    with np.errstate(all="ignore"):
        return {
            layer.name: sampled_error(
                checkpoint.weight(layer.name),
                source.matrix(source.structure.sites[layer.name], slice(0, PROFILE_ROWS)),
                layer.method,
            )
            for layer in checkpoint.judged_layers
        }
