"""The stages of a GGUF's audit. They compare the file with its source, and then llama.cpp's output with that of the
decoded weights, which separates a bad file from a bad runtime."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from woqtool.audit.auditor import Auditor
from woqtool.audit.finding import Audit, Finding
from woqtool.audit.gguf import keys
from woqtool.audit.gguf.tokenizer import audit_vocabulary
from woqtool.audit.gguf.weights import PlaceCheck, expected_places, is_calibrated, layout_findings
from woqtool.audit.runtime import SOUND_FILE, llama_cpp_findings
from woqtool.base.errors import InputError, Unsupported
from woqtool.base.text import some_of
from woqtool.engines.interface import Engine
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.names import Place
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.sampling import sampling_limits
from woqtool.storage.gguf.settings import describe
from woqtool.storage.gguf.vocabulary import Vocabulary


class GgufAuditor(Auditor):
    def __init__(self, file: GgufFile, source: SourceModel, options: RuntimeOptions) -> None:
        super().__init__(source, options)
        self._file = file
        self._findings: list[Finding] = []
        self._unknown: list[str] = []  # what woq could not look into

    def error_profile(self) -> dict[str, float]:
        with suppress(Unsupported):  # `audit` reports an unsupported layout.
            return super().error_profile()
        return {}

    def weight_findings(self) -> list[Finding]:
        if not describe(self.source.assets.resolved_config).is_named(self._file.architecture):
            return []
        findings, checks = layout_findings(self._file, self._places), self._tensors()
        for check in self._with_progress(checks):
            self._compare(check)
        calibrated, changed = is_calibrated(self._file, checks), self._file.changed_tensors()
        for check in checks:
            if finding := check.finding(calibrated, check.name in changed):
                findings.append(finding)
            else:
                self._note_healthy(check)
        return findings

    @cached_property
    def _places(self) -> list[Place]:
        return expected_places(self._file, self.source)

    def _tensors(self) -> list[PlaceCheck]:
        file = self._file
        fitting = [x for x in self._places if x.theirs in file.tensors and x.fits(file.tensors[x.theirs].shape)]
        file.paths()  # A file on the Hub is downloaded once, or each run of rows would be a request of its own.
        return [PlaceCheck(file, self.source, place) for place in fitting]

    def _stages(self) -> Audit:
        file, assets, vocabulary = self._file, self.source.assets, Vocabulary(self._file)
        on_llama_cpp, strange = self.options.engine != "torch", keys.unknown_keys(file)
        description = Description.of_files("the source", assets.embedded())
        notices = sampling_limits(description.generation)

        def token_findings() -> list[Finding]:
            expected = description.vocabulary(file.architecture, assets.text_config.vocab_size)
            audit = audit_vocabulary(file, vocabulary, expected, assets, on_llama_cpp)
            notices.extend(audit.notices)
            self._unknown += [audit.gap] if audit.gap else []
            return audit.findings

        self._attempt(lambda: keys.config_findings(file, assets))
        self._attempt(self.weight_findings)
        self._attempt(token_findings)
        is_sound = not self._findings
        self._attempt(lambda: keys.sampling_findings(file, description.generation, description.stops))
        self._attempt(lambda: keys.gguf_template_findings(vocabulary, assets))
        # A fault that a recipe may accept must not hide the runtime's.
        if on_llama_cpp and not self._unknown and all(finding.id for finding in self._findings):
            self._attempt(lambda: self._runtime_findings(is_sound, strange))
        if strange:
            names = f"{'keys' if strange[1:] else 'key'} {some_of([key[:80] for key in strange])}"
            self._unknown.append(f"the {names}, which may change what llama.cpp computes")
        gap = f"woq can't look into {', or '.join(dict.fromkeys(self._unknown))}." if self._unknown else None
        return Audit(self._findings, gap, notices=notices)

    def _attempt(self, stage: Callable[[], list[Finding]]) -> None:
        try:
            self._findings += stage()
        except Unsupported as feature:
            self._unknown.append(str(feature))

    def _runtime_facts(self, engine: Engine | None) -> dict[str, Any]:
        return engine.runtime if engine else {"engine": self.options.engine}

    def _runtime_findings(self, is_sound: bool, strange: list[str]) -> list[Finding]:
        """Checks llama.cpp's output. A fault is blamed on the first of any `strange` keys, which woq doesn't know."""
        try:
            findings = llama_cpp_findings(self._file, self.source, self.options.resolve().threads)
        except InputError as error:
            if type(error) is not InputError:
                raise
            # The only part of the file that no earlier stage looks at is the width of the numbers in its keys.
            stage = "config" if re.search(r"\bkey\b", str(error)) else "runtime"
            findings = [Finding("loading", stage, str(error))] if is_sound else []
        if not strange:
            return findings
        doubt = f"The cause may be the key {strange[0][:80]}."
        return [
            replace(x, stage="config", message=f"{x.message.removesuffix(SOUND_FILE).strip()} {doubt}")
            for x in findings
        ]
