"""The pieces of a Go template that print a value, each paired with the text that it should print. Ollama gives a
template no string functions, so trimming and JSON are loops over bytes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import product
from typing import Any

# By name, the characters that a chat template may strip from one end of a text.
STRIPPED = {"nothing": "", "newlines": "\n", "spaces": " \t\n\r"}
# By `strftime` code, the Go that prints that field of Ollama's date, which has the form YYYY-MM-DD.
DATE_FIELDS = {
    "%Y": "{{- slice . 0 4 }}",
    "%y": "{{- slice . 2 4 }}",
    "%m": "{{- slice . 5 7 }}",
    "%d": "{{- slice . 8 10 }}",
    "%-d": '{{- if eq (slice . 8 9) "0" }}{{ slice . 9 10 }}{{ else }}{{ slice . 8 10 }}{{ end }}',
}

# Prints a text without the characters that @LEFT and @RIGHT test for at its ends.
TRIM = """{{- $start := -1 }}{{ $end := 0 }}{{ $follows := false }}
{{- range $i := len . }}
  {{- $c := index $ $i }}
  {{- if $follows }}{{ $end = $i }}{{ end }}
  {{- $follows = not @RIGHT }}
  {{- if and (lt $start 0) (not @LEFT) }}{{ $start = $i }}{{ end }}
{{- end }}
{{- if $follows }}{{ $end = len . }}{{ end }}
{{- if and (ge $start 0) (lt $start $end) }}{{ slice . $start $end }}{{ end }}"""

# Go's JSON is compact, and escapes the characters of HTML. This template rewrites it as Python would print it.
JSON = r"""{{- $inText := false }}{{ $escape := "" }}{{ $indent := @MARGIN }}{{ $opened := false }}{{ $text := "" }}
{{- $before := "" }}
{{- range $i := len . }}
  {{- $c := slice (slice $ $i) 0 1 }}
  {{- if $escape }}
    {{- $escape = print $escape $c }}
    {{- if or (ne (slice $escape 1 2) "u") (eq (len $escape) 6) }}
      {{- if eq $escape "\\u003c" }}{{ $escape = "<" }}{{ else if eq $escape "\\u003e" }}{{ $escape = ">" }}
      {{- else if eq $escape "\\u0026" }}{{ $escape = "&" }}{{ end }}
      {{- $text = print $text $escape }}{{ $escape = "" }}
    {{- end }}
  {{- else if $inText }}
    {{- if eq $c "\\" }}{{ $escape = $c }}
    {{- else if eq $c "\"" }}{{ $inText = false }}@TEXT{{ $text = "" }}
    {{- else }}{{ $text = print $text $c }}{{ end }}
  {{- else if eq $c "]" "}" }}
    {{- $indent = slice $indent (len @STEP) }}{{ if not $opened }}{{ print @BREAK $indent }}{{ end }}
    {{- $opened = false }}{{ $c }}
  {{- else }}
    {{- if $opened }}{{ print @BREAK $indent }}{{ $opened = false }}{{ end }}
    {{- if eq $c "\"" }}{{ $inText = true }}
    {{- else if eq $c "[" "{" }}{{ $c }}{{ $indent = print $indent @STEP }}{{ $opened = true }}
    {{- else if eq $c "," }}{{ print @COMMA $indent }}
    {{- else if eq $c ":" }}{{ @COLON }}@WORDS
    {{- else }}{{ $c }}{{ end }}
  {{- end }}
  {{- $before = $c }}
{{- end }}"""
JSON_TEXT = r'{{ print "\"" $text "\"" }}'
PYTHON_WORDS = """
    {{- else if eq $c "t" }}True{{ else if eq $c "f" }}False{{ else if eq $c "n" }}None
    {{- else if or (eq $c "r" "u" "a" "l" "s") (and (eq $c "e") (eq $before "s" "u")) }}"""
# Python's `repr` puts a text in single quotes, unless the text holds a single quote and no double quote.
PYTHON_TEXT = r"""
      {{- $single := false }}{{ $double := false }}{{ $body := "" }}{{ $escaped := false }}
      {{- range $j := len $text }}
        {{- $d := slice (slice $text $j) 0 1 }}
        {{- if $escaped }}{{ $escaped = false }}
          {{- if eq $d "\"" }}{{ $double = true }}{{ else }}{{ $d = print "\\" $d }}{{ end }}
        {{- else if eq $d "\\" }}{{ $escaped = true }}{{ $d = "" }}
        {{- else if eq $d "'" }}{{ $single = true }}{{ $d = "\\'" }}{{ end }}
        {{- $body = print $body $d }}
      {{- end }}
      {{- if and $single (not $double) }}{{ print "\"" $text "\"" }}{{ else }}{{ print "'" $body "'" }}{{ end }}"""


@dataclass(frozen=True)
class Slot:
    """A Go action that prints a value. `helpers` are the named templates that it calls, with their bodies."""

    action: str
    helpers: tuple[tuple[str, str], ...] = ()


Spellings = dict[Slot, str]  # the ways to print one value, with the text that each gives


def quoted(text: str) -> str:
    """Returns a Go string literal without unprintable characters, which Ollama's Modelfile parser drops, and without
    three quotation marks in a row, at which the parser ends a template."""
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)


def _calling(name: str, body: str, argument: str) -> Slot:
    return Slot(f"template {quoted(name)} {argument}", ((name, body),))


def filled(body: str, **values: str) -> str:
    """Replaces each @NAME in a piece of Go with the keyword argument `name`."""
    return re.sub(r"@([A-Z]+)", lambda found: values[found[1].lower()], body)


def _trimmers() -> Iterator[tuple[str, str, str, str]]:
    """Yields each trimming template's name and body, and the characters that it strips from the left and the right."""

    def test(characters: str) -> str:
        return f"(eq $c {' '.join(str(ord(char)) for char in characters)})" if characters else "false"

    for (left, before), (right, after) in product(STRIPPED.items(), repeat=2):
        if before or after:
            yield f"trim {left}, {right}", filled(TRIM, left=test(before), right=test(after)), before, after


def _json_writer(comma: str, colon: str, indent: int = 0, depth: int = 0, as_python: bool = False) -> str:
    end = "\n" if indent else ""
    parts = {"comma": comma + end, "colon": colon, "break": end, "step": " " * indent, "margin": " " * indent * depth}
    return filled(
        JSON,
        **{name: quoted(text) for name, text in parts.items()},
        text=PYTHON_TEXT if as_python else JSON_TEXT,
        words=PYTHON_WORDS if as_python else "",
    )


TRIMMERS = list(_trimmers())
SPACED, COMPACT, PYTHON = _json_writer(", ", ": "), _json_writer(",", ":"), _json_writer(", ", ": ", as_python=True)
INDENTED = {(indent, depth): _json_writer(",", ": ", indent, depth) for indent in (2, 4) for depth in (0, 1)}


def text_spellings(variable: str, text: str) -> Spellings:
    """Returns the ways to print the text in a Go variable: unchanged, trimmed in each way, and as JSON."""
    trimmed = {_calling(name, body, variable): text.lstrip(left).rstrip(right) for name, body, left, right in TRIMMERS}
    as_json = _calling("json", SPACED, f"(json {variable})")
    return {Slot(variable): text, **trimmed, as_json: json.dumps(text, ensure_ascii=False)}


def json_spellings(compact: str, value: Any) -> Spellings:
    """Returns the ways to print a list or a mapping: in each style of JSON, and as Python's `repr`. `compact` is the Go
    expression that gives the value as Go's JSON."""
    spellings = {
        _calling("json", SPACED, compact): json.dumps(value, ensure_ascii=False),
        _calling("compact json", COMPACT, compact): json.dumps(value, ensure_ascii=False, separators=(",", ":")),
        _calling("python", PYTHON, compact): repr(value),
    }
    for (indent, depth), body in INDENTED.items():
        text = json.dumps(value, ensure_ascii=False, indent=indent).replace("\n", "\n" + " " * indent * depth)
        spellings[_calling(f"json, indent {indent}, depth {depth}", body, compact)] = text
    return spellings


def date_spellings(form: str, today: date) -> Spellings:
    """Returns the ways to print today and yesterday in a `strftime` format, or none if Ollama can't print it."""
    fields = DATE_FIELDS | {code: _month_names(code) for code in ("%B", "%b")}
    parts = [part for part in re.split(r"(%-?.)", form) if part]
    if any(part.startswith("%") and part not in fields for part in parts):
        return {}
    body = "\n".join(fields.get(part) or f"{{{{- {quoted(part)} }}}}" for part in parts)
    days = {"currentDate": today, "yesterdayDate": today - timedelta(1)}
    return {_calling(f"date {form}", body, function): day.strftime(form) for function, day in days.items()}


def _month_names(code: str) -> str:
    cases = (f'if eq (slice . 5 7) "{month:02}" }}}}{date(2000, month, 1).strftime(code)}' for month in range(1, 13))
    return "{{- " + "\n{{- else ".join(cases) + "{{ end }}"
