"""Runs the `tokenizer` stage of a GGUF, on llama.cpp itself where that can load the vocabulary."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial

from woqtool.audit.finding import Audit, Finding
from woqtool.audit.gguf.vocabulary import STAGE, TOKENS, VocabularyAudit
from woqtool.base.errors import InputError, MachineError, Unsupported
from woqtool.base.text import parse_json
from woqtool.engines.llama_cpp.behaviour import Behaviour, asked, asked_of_keys, worked_out
from woqtool.sources.assets import Assets
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.tokenizer import SENTENCEPIECE, tokenizer_kind
from woqtool.storage.gguf.vocabulary import Vocabulary

TOKENIZER_CONFIG = "tokenizer_config.json"


def audit_vocabulary(
    file: GgufFile, vocabulary: Vocabulary, source: SourceVocabulary, assets: Assets, on_llama_cpp: bool
) -> Audit:
    """Without llama.cpp, or if it won't load the vocabulary, woq works out from the keys what it would do."""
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
        with suppress(InputError):  # The runtime stage reports that.
            real = processes.enter_context(asked(file)) if on_llama_cpp else None
        behaviour = real or worked_out(vocabulary)

        @cache
        def best() -> Behaviour:
            if (written := source.written).behaves_as(vocabulary):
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
