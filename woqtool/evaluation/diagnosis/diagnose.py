"""`woq diagnose`: both stages for every layer, and a ranking of the healthy ones."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.checkpoint.container import TensorSpec, as_bytes
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.runtime import RuntimeOptions
from woqtool.evaluation.diagnosis import decoder
from woqtool.evaluation.diagnosis.kernels import KernelCheck
from woqtool.evaluation.diagnosis.probe import LossEstimate, Use, probe
from woqtool.evaluation.diagnosis.weights import WeightCheck, sampled_error
from woqtool.evaluation.fidelity import default_text, make_windows
from woqtool.models.engines import native_blueprint
from woqtool.models.loading import require_fit
from woqtool.models.source import SourceModel, row_runs
from woqtool.models.structure import Site
from woqtool.progress import progress
from woqtool.quant.floats import contiguous, to_float32

PROFILE_ROWS = 64
OWN_METHODS = ("rtn", "gptq", "tuned")


@dataclass(frozen=True)
class Finding:
    layer: str
    stage: str  # "weights" or "kernel"
    message: str
    pattern: str | None = None


@dataclass(frozen=True)
class HealthyLayer:
    layer: str
    weight_error: float  # relative to the source's size
    kl: float  # estimated, in nats a token
    share: float  # of all healthy layers' estimated KL


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    ranking: list[HealthyLayer]  # the costliest first
    runtime: dict[str, Any]


def diagnose(checkpoint: Checkpoint, source: SourceModel, options: RuntimeOptions) -> Diagnosis:
    """Layers are fed the float model's activations, so a fault in one never spills into the next one's verdict."""
    runtime = options.resolve()
    torch.set_num_threads(runtime.threads)
    require_fit(checkpoint, source.structure)
    findings = _changed_floats(checkpoint, source)
    healthy = []
    layers = checkpoint.layers.values()
    with progress("Diagnosing", sum(layer.n * layer.k for layer in layers)) as advance, np.errstate(all="ignore"):
        uses, tokens = probe(source)
        for layer in layers:
            read = partial(_source_rows, source, source.structure.sites[layer.name])
            weight = checkpoint.weight(layer.name)
            weights = WeightCheck(layer, str(checkpoint.settings.get("sym_range", "full")))
            kernel = KernelCheck(weight, _activations(uses[layer.name], layer.k), runtime, layer.role)
            loss = LossEstimate(uses.pop(layer.name))
            for rows in row_runs(TensorSpec(np.dtype(np.float32), (layer.n, layer.k))):
                original, stored = read(rows), weight.rows(rows).dequantize()
                loss.add(rows, original, weights.add(original, stored))
                kernel.add(rows, stored)
                advance(stored.size)
            verdicts = {"weights": weights.verdict(weight, read), "kernel": kernel.verdict()}
            for stage, verdict in verdicts.items():
                if verdict:
                    findings.append(Finding(layer.name, stage, verdict[0], verdict[1].name if verdict[1] else None))
            if not any(verdicts.values()):
                healthy.append((layer.name, weights.relative_error, loss.total / tokens))
    blueprint = native_blueprint(checkpoint, options)
    if blueprint and not findings:  # a faulty layer feeds the rest values that no tolerance was made for
        text = make_windows(default_text(), source.assets.tokenizer, min(decoder.TOKENS, blueprint.context), 1)[0]
        with np.errstate(all="ignore"):
            faults = decoder.decoder_faults(checkpoint, blueprint, runtime, text)
        findings += [Finding(name, "kernel", message) for name, message in faults]
    total = sum(kl for _, _, kl in healthy) or 1
    ranking = [HealthyLayer(name, error, kl, kl / total) for name, error, kl in healthy]
    return Diagnosis(
        findings,
        sorted(ranking, key=lambda layer: -layer.kl),
        {"engine": "native" if blueprint else "torch"} | runtime.facts(),
    )


def error_profile(checkpoint: Checkpoint, source: SourceModel) -> dict[str, float]:
    """Each layer's relative distance from its source, from a sample of rows: cheap enough for every report."""
    require_fit(checkpoint, source.structure)
    with np.errstate(all="ignore"):
        return {
            name: sampled_error(
                checkpoint.weight(name),
                source.matrix(source.structure.sites[name], slice(0, PROFILE_ROWS)),
                layer.method,
            )
            for name, layer in checkpoint.layers.items()
        }


def _source_rows(source: SourceModel, site: Site, rows: slice) -> NDArray[np.float32]:
    return to_float32(contiguous(source.matrix(site, rows)))


def _activations(uses: list[Use], k: int) -> NDArray[np.float32]:
    """An embedding has none, nor has a layer that the text never reaches: those get noise."""
    real = next((use.inputs.numpy() for use in uses if use.inputs.is_floating_point() and len(use.inputs)), None)
    return np.random.default_rng(0).standard_normal((64, k), np.float32) if real is None else real


def _changed_floats(checkpoint: Checkpoint, source: SourceModel) -> list[Finding]:
    """Our methods copy norms and biases. Others may fold scales into them."""
    if any(layer.method not in OWN_METHODS for layer in checkpoint.layers.values()):
        return []
    return [
        Finding(name.removesuffix(".weight"), "weights", f"{name} is stored as floats, yet differs from the source's.")
        for name in checkpoint.floats
        if name in source.specs and as_bytes(checkpoint.read(name)).tobytes() != as_bytes(source.read(name)).tobytes()
    ]
