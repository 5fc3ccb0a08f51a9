"""The stages of a checkpoint's audit: its embedded files, its weights, and the kernels that run them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from woqtool.audit.auditor import Auditor, Piece
from woqtool.audit.checkpoint import decoder
from woqtool.audit.checkpoint.files import FileAudit
from woqtool.audit.checkpoint.kernels import KernelCheck, noise
from woqtool.audit.checkpoint.weights import LayerCheck, float_findings
from woqtool.audit.finding import Audit, Finding
from woqtool.audit.patterns import ZEROS_OFF_BY_ONE
from woqtool.audit.tokens import sample_tokens
from woqtool.engines.choice import native_config
from woqtool.engines.interface import Engine
from woqtool.engines.torch.loading import require_fit
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint


class CheckpointAuditor(Auditor):
    def __init__(self, checkpoint: Checkpoint, source: SourceModel, options: RuntimeOptions) -> None:
        super().__init__(source, options)
        require_fit(checkpoint, source.structure)
        self._checkpoint = checkpoint

    def _tensors(self) -> list[LayerCheck]:
        weight, solved = lru_cache(1)(self._checkpoint.weight), self._checkpoint.solved
        return [
            LayerCheck(x, partial(weight, x.name), partial(self.source.module_rows, x.name), solved.get(x.name))
            for x in self._checkpoint.judged_layers
        ]

    def _stages(self) -> Audit:
        checkpoint, runtime = self._checkpoint, self.options.resolve()
        files = FileAudit(checkpoint, self.source.assets)
        in_files = files.findings()
        findings, rescaled = float_findings(checkpoint, self.source)
        findings += self._header_findings()
        for check in self._with_progress(self._tensors()):
            findings += self._layer_findings(check, runtime, rescaled)
        # The decoder's tolerances assume healthy layers, so it is checked only if no layer has a fault.
        is_sound = not findings and files.configs_agree and all(finding.id for finding in in_files)
        if is_sound and (config := native_config(checkpoint, self.options)):
            findings += decoder.findings(checkpoint, config, runtime, sample_tokens(self.source, config.context))
        return Audit(in_files + self._with_cause(findings))

    def _runtime_facts(self, engine: Engine | None) -> dict[str, Any]:
        name = "native" if native_config(self._checkpoint, self.options) else "torch"
        return {"engine": name} | self.options.resolve().facts()

    def _layer_findings(self, check: LayerCheck, runtime: Runtime, rescaled: bool) -> list[Finding]:
        layer, real = check.layer, self.ranking.inputs(check.name) if self.ranking else None
        inputs = noise(layer.k) if real is None else check.stored_columns(real)
        kernel = KernelCheck(check.weight, inputs, runtime, layer.role)
        # The last bits of an adapter's merge may depend on the CPU.
        is_repeatable = layer.method == "rtn" and not self.source.location.has_adapter
        team = runtime.team(beside_torch=True)

        def observe(piece: Piece) -> None:
            kernel.add(piece.rows, piece.stored)
            if is_repeatable:
                check.compare(piece.rows, layer.grid.round(layer.name, piece.source, runtime.isa, team))

        self._compare(check, observe)
        verdicts = {"weights": check.verdict(rescaled), "kernel": kernel.verdict()}
        if not any(verdicts.values()):
            self._note_healthy(check)
        found = [(stage, *verdict) for stage, verdict in verdicts.items() if verdict]
        return [Finding(layer.name, stage, text, pattern.name if pattern else None) for stage, text, pattern in found]

    def _header_findings(self) -> Iterator[Finding]:
        """Checks the fields of the header whose errors the values can't show. It skips another program's layers."""
        checkpoint, method = self._checkpoint, self._checkpoint.settings.get("method")
        for name, layer in () if checkpoint.is_foreign else checkpoint.layers.items():
            role, record = self.source.structure.sites[name].role, checkpoint.solved.get(name)
            if layer.role != role:
                yield Finding(name, "weights", f"Its role is given as {layer.role}, and is {role}.")
            elif layer.method not in ("rtn", method):
                yield Finding(name, "weights", f"Its method is given as {layer.method}, and the file's is {method}.")
            elif layer.permuted:
                yield Finding(name, "weights", f"Its inputs are reordered, which {layer.method} never does.")
            elif checkpoint.solved and layer.method != "rtn" and not (isinstance(record, dict) and record):
                yield Finding(name, "weights", "The record of how it was solved is missing.")

    def _with_cause(self, findings: list[Finding]) -> list[Finding]:
        """Adds the likely cause if half or more of an imported GPTQ file's layers have zero points that are off by one.
        GPTQ's two versions differ in just that way, and files often declare the wrong one."""
        read_as = self._checkpoint.settings.get("format")
        other = {"gptq": "gptq_v2", "gptq_v2": "gptq"}.get(str(read_as))
        shifted = [f for f in findings if (f.stage, f.pattern) == ("weights", ZEROS_OFF_BY_ONE.name)]
        if other is None or 2 * len(shifted) < len(self._checkpoint.layers):
            return findings
        cause = (
            f" The GPTQ file has the wrong zero-point convention: it was read as {read_as}, and is {other}. "
            f"Import it again with --gptq-format {other}."
        )
        return [replace(f, message=f.message + cause) if f in shifted else f for f in findings]
