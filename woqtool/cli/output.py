"""Prints results. Names and paths come from files and users, so rich's markup is never applied to them."""

import shlex
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from woqtool.base.text import for_terminal, printable, to_json

PIPED_WIDTH = 100  # columns that fit a CI log or a pasted bug report


def console() -> Console:
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = PIPED_WIDTH
    return out


def say(text: str = "", style: str = "") -> None:
    out = console()
    lines = (line for paragraph in for_terminal(text).split("\n") for line in _wrapped(paragraph, out.width))
    out.print(Text("\n".join(lines), style), soft_wrap=True)


def say_next(*command: str) -> None:
    say_command(shlex.join(command))


def say_command(line: str) -> None:
    """Prints the command to run next, unwrapped so that it can be copied."""
    console().print(Text(for_terminal(f"Next: {line}")), soft_wrap=True)


def _wrapped(text: str, width: int) -> list[str]:
    """Wraps text at spaces only, so that a path or a name is never broken."""
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]


def show_written(text: str) -> None:
    """Prints a model's text. On a terminal, control characters other than tabs and newlines are escaped."""
    print("\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text, end="", flush=True)


def print_json(value: Mapping[str, Any]) -> None:
    print(to_json(value))


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else Text(for_terminal(str(value)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold numbers, and are right-aligned."""
    out, cells = console(), [list(map(_cell, row)) for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    widths = _widths(list(zip(map(_cell, headings), *cells, strict=True)), out.width)
    for index, heading in enumerate(headings):
        justify: JustifyMethod = "left" if index < text_columns else "right"
        table.add_column(_cell(heading), justify=justify, overflow="fold", width=widths[index] if widths else None)
    for row in cells:
        table.add_row(*row)
    out.print(table)


def _widths(columns: Sequence[Sequence[Text]], total: int) -> list[int] | None:
    """Returns widths that fit `total` with their gaps and break no word, so that a name can be searched for and copied,
    or None if there are none. rich's own fitting would break a long name, or with `min_width` crop the table."""
    room = total - 2 * len(columns)
    least = [max((len(word) for cell in column for word in cell.plain.split()), default=0) for column in columns]
    widths = [min(max(map(len, column)), total) for column in columns]
    while sum(least) <= room < sum(widths):  # The column with the most to spare is narrowed.
        widths[max(range(len(widths)), key=lambda index: widths[index] - least[index])] -= 1
    return widths if sum(least) <= room else None


def print_facts(facts: Mapping[str, object]) -> None:
    out, indent = console(), max(map(len, facts)) + 2
    for name, value in facts.items():
        lines = _wrapped(for_terminal(str(value)), max(out.width - indent, 20))
        out.print(Text.assemble((f"{name:{indent}}", "bold"), f"\n{'':{indent}}".join(lines)), soft_wrap=True)
