"""The `config`, `tokenizer` and `template` stages of a GGUF: do its keys mean to llama.cpp what the source means?"""

import json
import re
from typing import Any

import numpy as np
from gguf import TokenType

from woqtool.engine.chat import chat_templates
from woqtool.engine.interface import added_prefix, stop_tokens
from woqtool.evaluation.diagnosis.differences import differences, finding_id, report, template_findings
from woqtool.evaluation.diagnosis.finding import Finding
from woqtool.evaluation.fidelity import default_text
from woqtool.formats.gguf.reader import GgufFile
from woqtool.formats.gguf.settings import ROPE_TENSORS, describe
from woqtool.formats.gguf.tokenizer import SENTENCEPIECE, SPLITTERS, tokenizer_kind
from woqtool.formats.gguf.vocabulary import ADDED, PREFIX, TEMPLATE, GgufTokenizer, Vocabulary
from woqtool.models.assets import Assets
from woqtool.models.model_files import GENERATION_CONFIG
from woqtool.text import parse_json

USED = (*ADDED, TokenType.NORMAL, TokenType.BYTE)


def config_findings(file: GgufFile, source: Assets) -> list[Finding]:
    """Raises Unsupported for a source that woq can't put in GGUF's terms."""
    model = describe(source.resolved_config)
    if not model.is_named(file.architecture):
        message = f"It is {file.architecture}, and the source is {model.architecture.name}."
        return [Finding("general.architecture", "config", message)]
    changed = model.differences(file.keys).items()
    findings = [x for key, pair in changed for x in report(f"{file.architecture}.{key}", "config", {key: pair})]
    for name in ROPE_TENSORS:
        expected = model.rope_tensors.get(name, np.empty(0))
        stored = file.decode(name) if name in file.tensors else np.empty(0)
        if expected.shape != stored.shape or not np.allclose(stored, expected, rtol=1e-3):
            findings.append(Finding(name, "config", "RoPE's frequencies are not scaled as the source's are."))
    return findings


def tokenizer_findings(vocabulary: Vocabulary, source: Assets) -> list[Finding]:
    """Converters name and pad unused tokens in their own ways, so only those of the source count."""
    tokenizer = source.tokenizer
    numbers = sorted((number, token) for token, number in tokenizer.get_vocab().items())
    added = set(tokenizer.added_tokens_decoder)
    findings: list[Finding] = []

    def compare(key: str, what: str, expected: Any, found: Any) -> None:
        if not any(finding.layer == PREFIX + key for finding in findings):
            findings.extend(report(PREFIX + key, "tokenizer", differences({what: expected}, {what: found})))

    for number, token in numbers[: source.text_config.vocab_size]:
        if number >= len(vocabulary.tokens) and token == "<image_soft_token>":  # Gemma 3's, which no text has
            continue
        found = vocabulary.tokens[number] if number < len(vocabulary.tokens) else None
        if found != token and not (number in added and found == token.replace("▁", " ")):
            compare("tokens", f"token {number}", token, found)
        elif (vocabulary.types[number] in ADDED) != (number in added) and _is_marker(token, number in added):
            compare("token_type", f"whether {token} is a token of its own", number in added, number not in added)
        elif number not in added and vocabulary.types[number] not in USED and _is_marker(token, False):
            compare("token_type", f"whether {token} is in use", True, False)
    prefix = added_prefix(tokenizer)
    compare("add_bos_token", "what starts a text", prefix, [vocabulary.ids.get("bos")] if vocabulary.adds_bos else [])
    ends = tokenizer.encode("a")[-1] == tokenizer.eos_token_id
    compare("add_eos_token", "whether EOS ends a text", ends, vocabulary.adds_eos)
    settings = parse_json(source.files.get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG)
    stops = stop_tokens(settings.get("eos_token_id", source.text_config.eos_token_id), tokenizer)
    is_missed = tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in vocabulary.stop_tokens
    if stops and (is_missed or vocabulary.ids.get("eos") not in stops):
        compare("eos_token_id", "EOS", tokenizer.eos_token_id, vocabulary.ids.get("eos"))
    for name in ("eot", "eom"):
        if name in vocabulary.ids and vocabulary.ids[name] not in stops | added:
            compare(f"{name}_token_id", "an ordinary token that ends an answer", None, vocabulary.ids[name])
    return findings


def _is_marker(token: str, is_added: bool) -> bool:
    """Converters take some plain tokens for special ones by their looks, which does no harm."""
    return is_added or not token.startswith("<")


def splitting_findings(vocabulary: Vocabulary, source: Assets) -> list[Finding]:
    """Raises Unsupported for a way of splitting that woq has no name for."""
    described = json.loads(source.tokenizer.backend_tokenizer.to_str())
    kind = tokenizer_kind(described)
    steps = {name: steps for (steps, _), name in SPLITTERS.items()}  # converters don't mind the rule for whole words
    if steps.get(kind, kind) != steps.get(vocabulary.splitter, vocabulary.splitter):
        message = f"llama.cpp will split text as for {vocabulary.splitter}, and the source does as for {kind}."
        return [Finding(PREFIX + "pre", "tokenizer", message, id=finding_id("tokenizer", vocabulary.splitter))]
    if kind == SENTENCEPIECE:  # its scores stand for the merges, and only what they give can be compared
        text = default_text()
        both = (tokenizer.encode(text) for tokenizer in (source.tokenizer, vocabulary.rebuilt()))
        return report(PREFIX + "scores", "tokenizer", differences(*({"the ids of a sample text": ids} for ids in both)))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    return report(PREFIX + "merges", "tokenizer", differences({"merges": merges}, {"merges": vocabulary.merges}))


def gguf_template_findings(vocabulary: Vocabulary, source: Assets) -> list[Finding]:
    names = {re.sub(r"[^A-Za-z0-9]", "_", name): name for name in chat_templates(source.files)}
    found = {names.get(name, name): text.replace("\r\n", "\n") for name, text in vocabulary.templates.items()}
    tokenizer = GgufTokenizer(vocabulary, source.tokenizer.encode, source.tokenizer.decode)
    return template_findings(TEMPLATE, found, [tokenizer], source)
