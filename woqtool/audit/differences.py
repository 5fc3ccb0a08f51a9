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
from woqtool.tokenization.chat import FIXED_DATE, chat_templates, render_chat
from woqtool.tokenization.interface import Tokenizer

CONVERSATION = [
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
]
SHOWN_CHARACTERS = 60

Values = Mapping[str, Any]


def template_findings(
    name: str, found: Mapping[str, str], tokenizers: Sequence[Tokenizer], source: Assets
) -> list[Finding]:
    """`found` has a file's templates, which each of `tokenizers` applies."""
    expected, wanted = chat_templates(source.files), rendered(source.tokenizer)
    texts = [rendered(tokenizer) for tokenizer in tokenizers]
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


def rendered(tokenizer: Tokenizer) -> str:
    if not tokenizer.chat_template:
        return ""
    try:
        return render_chat(tokenizer, CONVERSATION, add_generation_prompt=True, **FIXED_DATE)
    except Exception:  # a template is code, and may fail in any way
        return "(an error)"


def differences(expected: Values, found: Values, harmless: Collection[str] = ()) -> dict[str, tuple[Any, Any]]:
    """Returns the expected and the found value of each key that differs. A nested key's parts are joined by dots."""
    changes: dict[str, tuple[Any, Any]] = {}
    for key in dict.fromkeys([*expected, *found]):
        pair = expected.get(key), found.get(key)
        if key in harmless or key.startswith("_") or pair[0] == pair[1]:
            continue
        if key.endswith("_config") and all(isinstance(value, dict) for value in pair):
            changes |= {
                f"{key}.{inner}": both for inner, both in differences(expected[key], found[key], harmless).items()
            }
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
