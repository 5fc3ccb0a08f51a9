"""Holds a GGUF to its source, and then llama.cpp to the GGUF. So a bad file is told from a bad runtime."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from woqtool.errors import InputError, Unsupported
from woqtool.evaluation.diagnosis import gguf_keys
from woqtool.evaluation.diagnosis.finding import Audit, Finding
from woqtool.evaluation.diagnosis.gguf_weights import WeightAudit
from woqtool.evaluation.diagnosis.ranking import Ranking
from woqtool.evaluation.diagnosis.runtime import llama_cpp_findings
from woqtool.formats.gguf.reader import GgufFile
from woqtool.formats.gguf.settings import describe
from woqtool.formats.gguf.vocabulary import Vocabulary
from woqtool.models.source import SourceModel
from woqtool.models.torch_threads import use_threads
from woqtool.runtime.options import RuntimeOptions


def audit_gguf(file: GgufFile, source: SourceModel, options: RuntimeOptions, ranking: Ranking | None = None) -> Audit:
    threads, assets, vocabulary = options.resolve().threads, source.assets, Vocabulary(file)
    use_threads(threads)
    findings: list[Finding] = []
    unknown: list[str] = []

    def attempt(check: Callable[[], list[Finding]]) -> None:
        try:
            findings.extend(check())
        except Unsupported as feature:
            unknown.append(str(feature))

    def weights() -> list[Finding]:
        is_alike = describe(assets.resolved_config).is_named(file.architecture)
        return WeightAudit(file, source).findings(ranking) if is_alike else []

    with np.errstate(all="ignore"):
        attempt(partial(gguf_keys.config_findings, file, assets))
        attempt(weights)
        for check in (gguf_keys.tokenizer_findings, gguf_keys.splitting_findings):
            attempt(partial(check, vocabulary, assets))
        is_sound = not findings
        attempt(partial(gguf_keys.gguf_template_findings, vocabulary, assets))
        # A fault that a recipe may accept must not hide the runtime's.
        if options.engine != "torch" and not unknown and all(finding.id for finding in findings):
            attempt(partial(_runtime_findings, file, source, threads, is_sound))
    return Audit(findings, f"woq can't look into {unknown[0]}." if unknown else None)


def _runtime_findings(file: GgufFile, source: SourceModel, threads: int, is_sound: bool) -> list[Finding]:
    try:
        return llama_cpp_findings(file, source, threads, is_sound)
    except InputError as error:
        if type(error) is not InputError:
            raise
        # What is left of the file that the audit doesn't look at is the width of its keys' numbers.
        stage = "config" if re.search(r"\bkey\b", str(error)) else "runtime"
        return [Finding("loading", stage, str(error))] if is_sound else []
