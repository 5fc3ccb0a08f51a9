"""Printing results. Names and paths come from files and users, so they are text and never markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from woqtool.text import printable, to_json


def console() -> Console:
    """A pipe or a log has no edge to wrap at."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = 1000
    return out


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def print_json(value: Mapping[str, Any]) -> None:
    print(to_json(value))


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else Text(printable(str(value)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` are numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(_cell(heading), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console().print(table)


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        console().print(Text.assemble((f"{name:{width}}  ", "bold"), _cell(value)), soft_wrap=True)
