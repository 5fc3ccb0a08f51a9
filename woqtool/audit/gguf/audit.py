"""Compares a GGUF with its source, and then llama.cpp with the GGUF. That tells a bad file from a bad runtime."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from woqtool.audit.finding import Audit, Finding
from woqtool.audit.gguf import keys as gguf_keys
from woqtool.audit.gguf.unknown_keys import unknown_keys
from woqtool.audit.gguf.vocabulary import STAGE, TOKENS, VocabularyAudit
from woqtool.audit.gguf.weights import WeightAudit
from woqtool.audit.ranking import Ranking
from woqtool.audit.runtime import SOUND_FILE, llama_cpp_findings
from woqtool.base.errors import InputError, MachineError, Unsupported
from woqtool.base.text import parse_json, some_of
from woqtool.engines.llama_cpp.behaviour import Behaviour, asked, asked_of_keys, worked_out
from woqtool.engines.torch.threads import use_threads
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.sampling import sampling_limits
from woqtool.storage.gguf.settings import describe
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.tokenizer import SENTENCEPIECE, tokenizer_kind
from woqtool.storage.gguf.vocabulary import Vocabulary

TOKENIZER_CONFIG = "tokenizer_config.json"


def audit_gguf(file: GgufFile, source: SourceModel, options: RuntimeOptions, ranking: Ranking | None = None) -> Audit:
    threads, assets, vocabulary = options.resolve().threads, source.assets, Vocabulary(file)
    use_threads(threads)
    on_llama_cpp, strange = options.engine != "torch", unknown_keys(file)
    description = Description.of_files("the source", assets.embedded())
    findings: list[Finding] = []
    notices = sampling_limits(description.generation)
    unknown: list[str] = []

    def attempt(check: Callable[[], list[Finding]]) -> None:
        try:
            findings.extend(check())
        except Unsupported as feature:
            unknown.append(str(feature))

    def weights() -> list[Finding]:
        is_alike = describe(assets.resolved_config).is_named(file.architecture)
        return WeightAudit(file, source).findings(ranking) if is_alike else []

    def tokens() -> list[Finding]:
        expected = description.vocabulary(file.architecture, assets.text_config.vocab_size)
        audit = audit_vocabulary(file, vocabulary, expected, assets, on_llama_cpp)
        notices.extend(audit.notices)
        unknown.extend([audit.gap] if audit.gap else [])
        return audit.findings

    with np.errstate(all="ignore"):
        for check in (partial(gguf_keys.config_findings, file, assets), weights, tokens):
            attempt(check)
        is_sound = not findings
        attempt(lambda: gguf_keys.sampling_findings(file, description.generation, description.stops))
        attempt(partial(gguf_keys.gguf_template_findings, vocabulary, assets))
        # A fault that a recipe may accept must not hide the runtime's.
        if on_llama_cpp and not unknown and all(finding.id for finding in findings):
            attempt(partial(_runtime_findings, file, source, threads, is_sound, strange))
    if strange:
        names = some_of([key[:80] for key in strange])
        unknown.append(f"the key{'s' if strange[1:] else ''} {names}, which may change what llama.cpp computes")
    return Audit(
        findings, f"woq can't look into {', or '.join(dict.fromkeys(unknown))}." if unknown else None, notices=notices
    )


def audit_vocabulary(
    file: GgufFile, vocabulary: Vocabulary, source: SourceVocabulary, assets: Assets, on_llama_cpp: bool
) -> Audit:
    """Off llama.cpp, and for a vocabulary that it won't load, woq works out from the keys what it would do."""
    if not assets.has_tokenizer or not source.described:
        raise Unsupported("a source without a tokenizer that the tokenizers library runs")
    try:
        source.require_rows()
    except InputError as error:
        return Audit([Finding(TOKENS, STAGE, str(error))])
    gap = None
    try:
        tokenizer_kind(source.described)
    except Unsupported as feature:  # what tokens print and where answers end can be judged all the same
        kinds = {"llama": SENTENCEPIECE, "gpt2": "gpt-2" if source.merges else None}
        gap, source = str(feature), replace(source, assumed_kind=kinds.get(vocabulary.model))
    with ExitStack() as processes:
        real = None
        with suppress(InputError):  # the runtime stage tells of that
            real = processes.enter_context(asked(file)) if on_llama_cpp else None
        behaviour = real or worked_out(vocabulary)

        @cache
        def best() -> Behaviour:
            if (written := Vocabulary(source)).behaves_as(vocabulary):
                return behaviour
            return processes.enter_context(asked_of_keys(source.keys)) if real else worked_out(written)

        audit = VocabularyAudit(vocabulary, behaviour, source, best)
        settings = parse_json(assets.files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
        checks: list[Callable[[], None]] = [
            audit.check_spelling,
            partial(audit.check_start_and_end, settings),
            partial(audit.check_stops, assets.text_config.to_dict()),
            *([audit.check_printing] if gap else [audit.check_splitter, audit.check_printing, audit.check_ids]),
        ]
        for check in checks:
            try:
                check()
            except Unsupported as feature:
                gap = str(feature)
            except MachineError:
                if not audit.findings:  # llama.cpp aborts on a text that a faulty vocabulary has no token for
                    raise
    return Audit(list(audit.findings.values()), gap, notices=audit.notices)


def _runtime_findings(
    file: GgufFile, source: SourceModel, threads: int, is_sound: bool, strange: list[str]
) -> list[Finding]:
    """With `strange` keys, which woq doesn't understand, the file may be the cause of what llama.cpp does."""
    try:
        findings = llama_cpp_findings(file, source, threads)
    except InputError as error:
        if type(error) is not InputError:
            raise
        # What is left of the file that the audit doesn't look at is the width of its keys' numbers.
        stage = "config" if re.search(r"\bkey\b", str(error)) else "runtime"
        findings = [Finding("loading", stage, str(error))] if is_sound else []
    if not strange:
        return findings
    doubt = f"The cause may be the key {strange[0][:80]}."
    return [
        replace(x, stage="config", message=f"{x.message.removesuffix(SOUND_FILE).strip()} {doubt}") for x in findings
    ]
