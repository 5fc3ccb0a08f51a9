"""`woq diagnose`: both stages for every layer, and a ranking of the healthy ones."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.checkpoint.container import TensorSpec, as_bytes, row_runs
from woqtool.checkpoint.format import IMPORTED
from woqtool.checkpoint.reader import Checkpoint
from woqtool.evaluation.diagnosis import decoder
from woqtool.evaluation.diagnosis.kernels import KernelCheck
from woqtool.evaluation.diagnosis.patterns import ZEROS_OFF_BY_ONE
from woqtool.evaluation.diagnosis.probe import LossEstimate, Use, probe
from woqtool.evaluation.diagnosis.weights import WeightCheck, sampled_error
from woqtool.evaluation.fidelity import default_text, make_windows
from woqtool.models.engines import native_config
from woqtool.models.loading import require_fit
from woqtool.models.source import SourceModel
from woqtool.models.structure import Site
from woqtool.progress import progress
from woqtool.quant.floats import contiguous, to_float32
from woqtool.runtime.options import RuntimeOptions

PROFILE_ROWS = 64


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
    layers = list(map(checkpoint.as_judged, checkpoint.layers.values()))
    with progress("Diagnosing", sum(layer.n * layer.k for layer in layers)) as advance, np.errstate(all="ignore"):
        uses, tokens = probe(source)
        for layer in layers:
            permuted = checkpoint.weight(layer.name)  # both stages go by the stored columns
            weight, order = replace(permuted, order=None), permuted.order
            read = partial(_source_rows, source, source.structure.sites[layer.name], order)
            weights = WeightCheck(layer, str(checkpoint.settings.get("sym_range", "full")))
            kernel = KernelCheck(weight, _columns(_activations(uses[layer.name], layer.k), order), runtime, layer.role)
            loss = LossEstimate(uses.pop(layer.name))
            for rows in row_runs(TensorSpec(np.dtype(np.float32), (layer.n, layer.k))):
                original, stored = read(rows), weight.rows(rows).dequantize()
                loss.add(
                    rows, original, _columns(weights.add(original, stored), None if order is None else order.argsort())
                )
                kernel.add(rows, stored)
                advance(stored.size)
            verdicts = {"weights": weights.verdict(weight, read), "kernel": kernel.verdict()}
            for stage, verdict in verdicts.items():
                if verdict:
                    findings.append(Finding(layer.name, stage, verdict[0], verdict[1].name if verdict[1] else None))
            if not any(verdicts.values()):
                healthy.append((layer.name, weights.relative_error, loss.total / tokens))
    config = native_config(checkpoint, options)
    if config and not findings:  # a faulty layer feeds the rest values that no tolerance was made for
        text = make_windows(default_text(), source.assets.tokenizer, min(decoder.TOKENS, config.context), 1)[0]
        with np.errstate(all="ignore"):
            faults = decoder.decoder_faults(checkpoint, config, runtime, text)
        findings += [Finding(name, "kernel", message) for name, message in faults]
    total = sum(kl for _, _, kl in healthy) or 1
    ranking = [HealthyLayer(name, error, kl, kl / total) for name, error, kl in healthy]
    return Diagnosis(
        _with_cause(findings, checkpoint),
        sorted(ranking, key=lambda layer: -layer.kl),
        {"engine": "native" if config else "torch"} | runtime.facts(),
    )


def error_profile(checkpoint: Checkpoint, source: SourceModel) -> dict[str, float]:
    """Each layer's relative distance from its source, from a sample of rows: cheap enough for every report."""
    require_fit(checkpoint, source.structure)
    with np.errstate(all="ignore"):
        return {
            name: sampled_error(
                checkpoint.weight(name),
                source.matrix(source.structure.sites[name], slice(0, PROFILE_ROWS)),
                checkpoint.as_judged(layer).method,
            )
            for name, layer in checkpoint.layers.items()
        }


def _columns(values: NDArray[np.float32], order: NDArray[Any] | None) -> NDArray[np.float32]:
    return values if order is None else np.ascontiguousarray(values[:, order])


def _source_rows(source: SourceModel, site: Site, order: NDArray[Any] | None, rows: slice) -> NDArray[np.float32]:
    return _columns(to_float32(contiguous(source.matrix(site, rows))), order)


def _with_cause(findings: list[Finding], checkpoint: Checkpoint) -> list[Finding]:
    """GPTQ's two versions differ by one in every zero point, and files often declare the wrong one."""
    read_as = checkpoint.settings.get("format")
    other = {"gptq": "gptq_v2", "gptq_v2": "gptq"}.get(str(read_as))
    shifted = [f for f in findings if (f.stage, f.pattern) == ("weights", ZEROS_OFF_BY_ONE.name)]
    if other is None or 2 * len(shifted) < len(checkpoint.layers):
        return findings
    cause = (
        f" The GPTQ file has the wrong zero-point convention: it was read as {read_as}, and is {other}. "
        f"Import it again with --gptq-format {other}."
    )
    return [replace(f, message=f.message + cause) if f in shifted else f for f in findings]


def _activations(uses: list[Use], k: int) -> NDArray[np.float32]:
    """An embedding has none, nor has a layer that the text never reaches: those get noise."""
    real = next((use.inputs.numpy() for use in uses if use.inputs.is_floating_point() and len(use.inputs)), None)
    return np.random.default_rng(0).standard_normal((64, k), np.float32) if real is None else real


def _changed_floats(checkpoint: Checkpoint, source: SourceModel) -> list[Finding]:
    """Our methods copy norms and biases. Others may fold scales into them."""
    if any(checkpoint.as_judged(layer).method == IMPORTED for layer in checkpoint.layers.values()):
        return []
    return [
        Finding(name.removesuffix(".weight"), "weights", f"{name} is stored as floats, yet differs from the source's.")
        for name in checkpoint.floats
        if name in source.specs and as_bytes(checkpoint.read(name)).tobytes() != as_bytes(source.read(name)).tobytes()
    ]
