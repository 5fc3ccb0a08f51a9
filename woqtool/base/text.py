"""Formatting, escaping and parsing of the text that woq shows to people and to programs."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from woqtool.base.errors import InputError, first_line

# Control characters other than the newline, characters that XML forbids, and bidirectional overrides.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
CI_COMMAND = re.compile(r"(?<![\w:]):(?=:[a-zA-Z-]+(::| ))|#(?=#(vso|teamcity)?\[)")
# Markdown's syntax, and the characters that GitHub turns into a link, an emoji or a mention.
ACTIVE_IN_MARKDOWN = re.compile(
    r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )"
)
# The folders of an absolute path, and a URL. Either can reveal a user's name or a private host.
FOLDERS = re.compile(r"""(?<![^\s=+(\['"])~?/(?:[^/\s][^/,:'"\n]*/)+""")
URL = re.compile(r"""\bhttps?://[^\s,)'"]*[^\s,)'".:]""", re.IGNORECASE)


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would otherwise obey."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def for_terminal(text: str) -> str:
    """Escapes control characters, and the commands that a CI server would obey in its log, such as `::error::`."""
    return CI_COMMAND.sub(lambda match: f"\\x{ord(match[0]):02x}", printable(text))


def without_locations(text: str) -> str:
    """Prepares text for publishing: cuts each absolute path to its last name, and removes URLs."""
    return FOLDERS.sub("", URL.sub("(URL)", text))


def markdown_text(text: str) -> str:
    return ACTIVE_IN_MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", printable(text).replace("\n", " "))


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    """The columns after the first `text_columns` hold numbers, and are right-aligned."""
    rule = ["---" if index < text_columns else "--:" for index in range(len(headings))]
    lines = [map(markdown_text, headings), rule, *(map(markdown_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def human_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{2 if size >= 1e9 else 1}f} {unit}"
    return f"{count:.0f} B"


def parse_bytes(text: str) -> float | None:
    """Returns the bytes in a size such as 4.5GB or 100 MiB, or None if the text is not a size."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b|b)", text.strip().lower())
    if not found:
        return None
    number, prefix, is_binary = found.groups()
    return float(number) * (1024 if is_binary else 1000) ** (None, "k", "m", "g", "t").index(prefix)


def human_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def figure(value: float | None, sign: str = "") -> str:
    """Formats a number to four significant digits, or as a whole number from a thousand to a billion."""
    if value is None:
        return ""
    return f"{value:{sign},.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def parse_json(data: bytes, label: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} is not valid JSON: {first_line(error)}. Fix it, or fetch it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{label} must hold a JSON object. Fix it, or fetch it again.")
    return value


def to_json(value: Any, indent: int | None = 2) -> str:
    """Returns strict JSON, in which NaN and infinity become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def describe_runtime(runtime: Mapping[str, Any]) -> str:
    if runtime["engine"] == "server":
        program = runtime.get("server") or "a server of version"
        return f"{program} {runtime['engine_version']}, as {runtime['served_name']}"
    if runtime["engine"] in ("llama.cpp", "transformers") or "compute" not in runtime:
        return runtime.get("engine_version") or runtime["engine"]
    compute = runtime["compute"]
    head = f" ({runtime['head_compute']} in the head)" if runtime["head_compute"] != compute else ""
    engine = f"{runtime['engine']} engine on {runtime['device']}"
    if "device_name" in runtime:
        return f"{engine} ({runtime['device_name']}), {compute} compute{head}"
    return f"{engine}, ISA {runtime['isa']}, {compute} compute{head}, {counted(runtime['threads'], 'thread')}"


def falls_short(longest: int, context: int | None) -> bool:
    """Whether a length is less than a context by more than the few tokens that a chat must leave free."""
    return context is not None and longest < 0.95 * context


def describe_tested(task: str, tested: Mapping[str, Any], context: int | None = None) -> str:
    """Describes a task's entry under the JSON key `tested`. `context` is the length that the user asked for."""
    text = (
        f"{task} was tested on {counted(tested['passages'], 'passage')} of {tested['data']}: "
        f"{counted(tested['tokens'], 'token')} scored, with a longest context of {counted(tested['longest'], 'token')}."
    )
    unfilled = falls_short(tested["longest"], context)
    return f"{text} No passage filled the context of {context:,} that was asked for." if unfilled else text


def json_in(files: Mapping[str, bytes], name: str, label: str = "") -> dict[str, Any]:
    """Returns one of a model's JSON files, which is empty if it is absent. `label` names the model in an error."""
    return parse_json(files.get(name, b"{}"), f"{name} of {label}" if label else name)
