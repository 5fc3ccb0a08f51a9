"""Findings for settings and templates that differ from the source's."""

import json
import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any

import xxhash

from woqtool.audit.finding import Finding
from woqtool.base.text import some_of
from woqtool.sources.assets import Assets
from woqtool.tokenization.chat import FIXED_DATE, chat_templates
from woqtool.tokenization.interface import Tokenizer
from woqtool.tokenization.samples import CONVERSATION, try_render

SHOWN_CHARACTERS = 60

Values = Mapping[str, Any]


def template_findings(
    name: str, found: Mapping[str, str], tokenizers: Sequence[Tokenizer], source: Assets
) -> list[Finding]:
    """Compares a file's chat templates (`found`), and the prompts that its `tokenizers` render, with the source's."""
    expected, wanted = chat_templates(source.files), _rendered(source.tokenizer)
    texts = [_rendered(tokenizer) for tokenizer in tokenizers]
    written = next((text for text in texts if text != wanted), wanted)
    if found == expected and written == wanted:
        return []
    if not found:
        message = "The source has a chat template, and this file has none."
    elif written != wanted:
        message = f"The chat template writes {side_by_side(wanted, written, 'the source')}."
    else:
        message = f"The chat template has {side_by_side(expected, found, 'the source')}."
    return [Finding(name, "template", message, id=finding_id("template", [found, texts]))]


def _rendered(tokenizer: Tokenizer) -> str:
    text = try_render(tokenizer, CONVERSATION, **FIXED_DATE) if tokenizer.chat_template else ""
    return "(an error)" if text is None else text


def differences(expected: Values, found: Values, harmless: Collection[str] = ()) -> dict[str, tuple[Any, Any]]:
    """Returns the expected and the found value of each key that differs. A nested key's parts are joined by dots."""
    changes: dict[str, tuple[Any, Any]] = {}
    for key in dict.fromkeys([*expected, *found]):
        pair = expected.get(key), found.get(key)
        if key in harmless or key.startswith("_") or pair[0] == pair[1]:
            continue
        if key.endswith("_config") and all(isinstance(value, dict) for value in pair):
            nested = differences(expected[key], found[key], harmless)
            changes |= {f"{key}.{inner}": both for inner, both in nested.items()}
        else:
            changes[key] = pair
    return changes


def report(name: str, stage: str, changes: Mapping[str, tuple[Any, Any]], other: str = "the source") -> list[Finding]:
    if not changes:
        return []
    first, *rest = changes
    message = f"For {first} it has {side_by_side(*changes[first], other)}."
    message += f" It also differs in {some_of(rest)}." if rest else ""
    return [Finding(name, stage, message, id=finding_id(stage, {key: found for key, (_, found) in changes.items()}))]


def side_by_side(expected: Any, found: Any, other: str) -> str:
    """Returns a phrase that quotes both values, from a little before their first difference."""
    texts = [json.dumps(value, ensure_ascii=False, sort_keys=True) for value in (found, expected)]
    alike = sum(1 for _ in takewhile(bool, map(operator.eq, *texts)))
    start = max(alike - SHOWN_CHARACTERS // 3, 0)
    end = start + SHOWN_CHARACTERS
    ours, theirs = (f"{'…' if start else ''}{text[start:end]}{'…' if text[end:] else ''}" for text in texts)
    return f"{ours}, against {theirs} in {other}"


def finding_id(stage: str, content: object) -> str:
    return f"{stage}-{xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, default=repr).encode())[:10]}"
