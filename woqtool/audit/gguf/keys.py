"""The `config` and `template` stages of a GGUF: do its keys mean to llama.cpp what the source means?"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from woqtool.audit.differences import differences, finding_id, report, template_findings
from woqtool.audit.finding import Finding
from woqtool.sources.assets import Assets
from woqtool.storage.checkpoint.format import METADATA_KEY
from woqtool.storage.gguf import sampling
from woqtool.storage.gguf.header import typed_list
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.settings import ROPE_TENSORS, are_alike, describe
from woqtool.storage.gguf.token_keys import template_key
from woqtool.storage.gguf.vocabulary import PREFIX, TEMPLATE, GgufTokenizer, Vocabulary
from woqtool.tokenization.chat import chat_templates

OLLAMA_STOPS = PREFIX + "eos_token_ids"  # Ollama reads this key, and llama.cpp doesn't.
# The `tokenizer` and `config` stages judge these keys, and every NAME_token_id.
JUDGED = """model pre tokens token_type scores merges add_bos_token add_eos_token add_space_prefix
    metaspace.prepend_scheme suppress_tokens eos_token_ids"""
# These keys never affect an answer, or apply only to kinds of tokenizer that the audit doesn't cover anyway.
IDLE = """token_type_count add_sep_token add_padding_token add_unknown_token add_mask_token clean_spaces
    remove_extra_whitespaces precompiled_charsmap normalizer.nfc normalizer.lowercase normalizer.strip_accents"""
TOKEN_ID = r"(bos|eos|eot|eom|unknown|seperator|padding|cls|mask|prefix|suffix|middle|fim_(pre|suf|mid|pad|rep|sep))"
UNDERSTOOD = (
    re.escape(METADATA_KEY),
    r"(split|quantize)\..*",
    r"general\.(?!sampling\.|tensor_extra\.).*",  # These keys only describe the model.
    *(re.escape(sampling.PREFIX + name) for name in sampling.SETTINGS),
    *(re.escape(PREFIX + name) for name in (JUDGED + " " + IDLE).split()),
    rf"{re.escape(PREFIX)}{TOKEN_ID}_token_id",
    rf"{re.escape(TEMPLATE)}(s|\..*)?|tokenizer\.huggingface\.json",
)
READ_BY_LLAMA_CPP = ("general.", "tokenizer.", "prism.", "adapter.", "xielu.", "lilicorr.")
# Publishers add text keys of their own that say who made a file, and when.
PROVENANCE = re.compile(r"quantiz|convert|author|publish|licen[cs]e|version|commit|date|url|note|comment|descri|_by$")


def config_findings(file: GgufFile, source: Assets) -> list[Finding]:
    """Compares the architecture's keys and RoPE tensors with the source's. Raises Unsupported for an unknown family."""
    model = describe(source.resolved_config)
    if not model.is_named(file.architecture):
        message = f"It is {file.architecture}, and the source is {model.architecture.name}."
        return [Finding("general.architecture", "config", message)]
    findings = []
    for key, (expected, found) in model.differences(file.keys).items():
        name = f"{file.architecture}.{key}"
        if key == "context_length" and expected < model.contexts[1] and type(found) is int and found > expected:
            message = (
                f"It is {found:,}, and the source attends to only the last {expected:,} tokens. llama.cpp has no "
                "sliding window for this family, so it computes otherwise past that length."
            )
            findings.append(Finding(name, "config", message, id=finding_id("config", {key: found})))
        else:
            findings += report(name, "config", {key: (expected, found)})
    for name in ROPE_TENSORS:
        factors = model.rope_tensors.get(name, np.empty(0))
        stored = file.decode(name) if name in file.tensors else np.empty(0)
        if factors.shape != stored.shape or not np.allclose(stored, factors, rtol=1e-3):
            findings.append(Finding(name, "config", "RoPE's frequencies are not scaled as the source's are."))
    return findings


def sampling_findings(file: GgufFile, generation: Mapping[str, Any], stops: Collection[int]) -> list[Finding]:
    """Compares the default sampling, the suppressed tokens and Ollama's stop tokens with the source's. A setting that
    the source leaves unset may be absent from the file, or have llama.cpp's or transformers' default."""
    findings = []
    for name, (source_key, llama_cpp_default, transformers_default) in sampling.SETTINGS.items():
        key, wanted = sampling.PREFIX + name, generation.get(source_key)
        found = file.keys.get(key, llama_cpp_default)
        is_applied = wanted is not None and (generation.get("do_sample") or name == "penalty_repeat")
        greedy = [0] if name == "temp" and not generation.get("do_sample") else []
        fitting = [wanted] if is_applied else [wanted, llama_cpp_default, transformers_default, *greedy]
        if not any(are_alike(_as_float(found), _as_float(value)) for value in fitting):
            value = f"{found:.6g}" if type(found) is float else str(found)[:60]
            has = f"It is {value}" if key in file.keys else f"It is absent, so llama.cpp takes {value}"
            source_has = "leaves it unset" if wanted is None else f"has {wanted}"
            message = f"{has} for every request that doesn't set it, and the source {source_has}."
            findings.append(Finding(key, "config", message, id=finding_id("config", {key: found})))
    suppressed = sorted(set(typed_list(file.keys, sampling.SUPPRESSED, (int,), file.label)))
    both = ({"the tokens that are never written": x} for x in (sampling.suppressed_tokens(generation), suppressed))
    findings += report(sampling.SUPPRESSED, "config", differences(*both))
    if not set(listed := typed_list(file.keys, OLLAMA_STOPS, (int,), file.label)) <= set(stops):
        findings += report(OLLAMA_STOPS, "tokenizer", {"Ollama's stop tokens": (list(stops), listed)})
    return findings


def _as_float(value: object) -> object:
    return float(value) if type(value) is int else value


def gguf_template_findings(vocabulary: Vocabulary, source: Assets) -> list[Finding]:
    names = {template_key(name): name for name in chat_templates(source.files)}
    found = {names.get(name, name): text.replace("\r\n", "\n") for name, text in vocabulary.templates.items()}
    tokenizer = GgufTokenizer(vocabulary, source.tokenizer.encode, source.tokenizer.decode)
    return template_findings(TEMPLATE, found, [tokenizer], source)


def unknown_keys(file: GgufFile) -> list[str]:
    """Returns the keys that may change the output, and that no stage understands. The architecture's own keys are left
    to `config_findings`."""

    def is_provenance(key: str) -> bool:
        return type(file.keys[key]) is str and not key.startswith(READ_BY_LLAMA_CPP) and bool(PROVENANCE.search(key))

    others = (key for key in file.keys if not key.startswith(f"{file.architecture}."))
    return [key for key in others if not re.fullmatch("|".join(UNDERSTOOD), key) and not is_provenance(key)]
