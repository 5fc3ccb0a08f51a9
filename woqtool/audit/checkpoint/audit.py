"""Holds a checkpoint to its source, at every stage. It needs no threshold, and no score."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.audit.checkpoint import decoder
from woqtool.audit.checkpoint.files import FileAudit
from woqtool.audit.checkpoint.floats import float_findings
from woqtool.audit.checkpoint.kernels import KernelCheck, noise
from woqtool.audit.finding import Finding
from woqtool.audit.patterns import ZEROS_OFF_BY_ONE
from woqtool.audit.ranking import Ranking
from woqtool.audit.weights import WeightCheck
from woqtool.base.progress import progress
from woqtool.engines.choice import native_config
from woqtool.engines.torch.loading import require_fit
from woqtool.engines.torch.threads import use_threads
from woqtool.evaluation.fidelity import default_text, make_windows
from woqtool.quant.floats import contiguous, to_float32
from woqtool.quant.rounding import round_to_nearest
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import TensorSpec, row_runs

Floats = NDArray[np.float32]

LAYER_OVERHEAD = 300_000  # what checking any layer costs, in weights: for the progress bar, and roughly measured


def audit(
    checkpoint: Checkpoint, source: SourceModel, options: RuntimeOptions, ranking: Ranking | None = None
) -> list[Finding]:
    runtime = options.resolve()
    use_threads(runtime.threads)
    require_fit(checkpoint, source.structure)
    files = FileAudit(checkpoint, source.assets)
    in_files = files.findings()
    with np.errstate(all="ignore"):
        findings, rescaled = float_findings(checkpoint, source)
        findings += _wrong_settings(checkpoint, source)
        layers = checkpoint.judged_layers
        with progress("Auditing", sum(layer.n * layer.k + LAYER_OVERHEAD for layer in layers)) as advance:
            for layer in layers:
                findings += _layer_findings(checkpoint, source, layer, runtime, rescaled, ranking)
                advance(layer.n * layer.k + LAYER_OVERHEAD)
        # A faulty layer feeds the rest values that no tolerance was made for.
        sound = not findings and files.configs_agree and all(finding.id for finding in in_files)
        if sound and (config := native_config(checkpoint, options)):
            text = make_windows(default_text(), source.assets.tokenizer, min(decoder.TOKENS, config.context), 1)[0]
            faults = decoder.decoder_faults(checkpoint, config, runtime, text)
            findings += [Finding(name, "kernel", message) for name, message in faults]
    return in_files + _with_cause(findings, checkpoint)


def _layer_findings(
    checkpoint: Checkpoint,
    source: SourceModel,
    layer: PackedLayer,
    runtime: Runtime,
    rescaled: bool,
    ranking: Ranking | None,
) -> list[Finding]:
    permuted = checkpoint.weight(layer.name)  # both stages go by the stored columns
    weight, order = replace(permuted, order=None), permuted.order
    read = partial(_source_rows, source, source.structure.sites[layer.name], order)
    sym_range = str(checkpoint.settings.get("sym_range", "full"))
    weights = WeightCheck(layer, sym_range, checkpoint.solved.get(layer.name), rescaled)
    # The last bits of an adapter's merge may depend on the CPU.
    repeatable = layer.method == "rtn" and not source.location.has_adapter
    real = ranking.inputs(layer.name) if ranking else None
    kernel = KernelCheck(weight, noise(layer.k) if real is None else _columns(real, order), runtime, layer.role)
    for rows in row_runs(TensorSpec(np.dtype(np.float32), (layer.n, layer.k))):
        part, original = weight.rows(rows), read(rows)
        stored = part.dequantize()
        error = weights.add(original, stored)
        if repeatable:
            team = runtime.team(beside_torch=True)
            weights.compare(part, round_to_nearest(layer.name, original, layer.grid, sym_range, runtime.isa, team))
        if ranking:
            ranking.add(layer.name, rows, original, _columns(error, None if order is None else order.argsort()))
        kernel.add(rows, stored)
    verdicts = {"weights": weights.verdict(weight, read), "kernel": kernel.verdict()}
    if ranking and not any(verdicts.values()):
        ranking.keep([layer.name], layer.name, weights.relative_error)
    found = [(stage, *verdict) for stage, verdict in verdicts.items() if verdict]
    return [Finding(layer.name, stage, message, pattern.name if pattern else None) for stage, message, pattern in found]


def _columns(values: Floats, order: NDArray[Any] | None) -> Floats:
    return values if order is None else np.ascontiguousarray(values[:, order])


def _source_rows(source: SourceModel, site: Site, order: NDArray[Any] | None, rows: slice) -> Floats:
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


def _wrong_settings(checkpoint: Checkpoint, source: SourceModel) -> list[Finding]:
    """What the header says of one of our own layers, where its values can't show that to be wrong."""
    findings = []
    for name, layer in () if checkpoint.is_foreign else checkpoint.layers.items():
        role, record = source.structure.sites[name].role, checkpoint.solved.get(name)
        if layer.role != role:
            message = f"Its role is given as {layer.role}, and is {role}."
        elif layer.method not in ("rtn", checkpoint.settings.get("method")):
            message = f"Its method is given as {layer.method}, and the file's is {checkpoint.settings.get('method')}."
        elif layer.permuted:
            message = f"Its inputs are reordered, which {layer.method} never does."
        elif checkpoint.solved and layer.method != "rtn" and not (isinstance(record, dict) and record):
            message = "The record of how it was solved is missing."
        else:
            continue
        findings.append(Finding(name, "weights", message))
    return findings
