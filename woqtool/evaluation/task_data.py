"""Gives the fields of a user's file the types that an lm-eval task needs, and changes no text in doing so.

A table has only text, while a task indexes its choices by a label, and loops over lists. The task's own templates show
which field is used in which way. A field that they show to the model, or compare with its answer, stays as typed.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import datasets
import jinja2
from jinja2 import nodes

from woqtool.data.files import Cell, Number, Record, as_typed, parse_structure

TEMPLATES = ("doc_to_text", "doc_to_target", "doc_to_choice", "description", "gen_prefix")
LABEL_NAME = re.compile(r"label|gold|answer|target|correct|index|idx", re.IGNORECASE)
NUMBER_FILTERS = ("abs", "round")
LIST_FILTERS = ("first", "last", "join", "list", "map", "select", "reject", "selectattr", "sort", "unique")
MAX_DEPTH = 32  # Lists and mappings that are nested deeper in a field are left as they are.
TRIAL_RECORDS = 8


class Use(Enum):
    TEXT = auto()
    NUMBER = auto()  # in arithmetic, as an index, or compared with a number
    TRUTH = auto()
    STRUCTURE = auto()
    CHOICES = auto()  # a list, whose items are text
    ANSWER = auto()  # text, or a list of the texts that are right
    LABEL = auto()  # the index of the right choice, or else its text


def task_fields(records: Sequence[Record], config: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns the records as columns, with the types that the task in `config` needs."""
    columns = {name: [record.get(name) for record in records] for name in dict.fromkeys(k for r in records for k in r)}
    uses = _uses(config, list(columns))
    for name in columns:
        if Use.LABEL in uses[name] and all(_names_a_choice(record.get(name), record, config) for record in records):
            uses[name] = {Use.TEXT}

    def read(as_text: Sequence[str]) -> dict[str, list[Any]]:
        return {name: _column(cells, {Use.TEXT} if name in as_text else uses[name]) for name, cells in columns.items()}

    first = read([])
    if not any(callable(config.get(key)) for key in (*TEMPLATES, "process_docs")):
        return first
    # A task's Python code can't be analysed as its templates can, so numeric columns are tried as numbers and as text.
    unsure = [
        name
        for name, cells in columns.items()
        if not uses[name] and isinstance(cells[0], Cell) and isinstance(first[name][0], int | float)
    ]
    readings = [[name for name in unsure if not LABEL_NAME.search(name)], [], unsure]
    if config.get("output_type") != "multiple_choice":
        readings.insert(0, unsure)
    return next((fields for fields in map(read, readings) if _works(fields, config)), first) if unsure else first


def _names_a_choice(label: Any, record: Record, config: Mapping[str, Any]) -> bool:
    """Whether a label such as `true` or `1.5` is the text of a choice. A whole number is an index, as on the Hub."""
    choices = str(config["doc_to_choice"])
    places = [choices, *(str(value) for name, value in record.items() if name in choices)]
    return isinstance(label, Cell) and not label.isdecimal() and any(label in place for place in places)


def _works(fields: Mapping[str, list[Any]], config: Mapping[str, Any]) -> bool:
    """Whether the task's functions take the first few records without an error."""
    with suppress(Exception):
        docs = datasets.Dataset.from_dict({name: values[:TRIAL_RECORDS] for name, values in fields.items()})
        for doc in config["process_docs"](docs) if config.get("process_docs") else docs:
            for function in filter(callable, map(config.get, TEMPLATES)):
                function(doc)
        return True
    return False


def _uses(config: Mapping[str, Any], names: Sequence[str]) -> defaultdict[str, set[Use]]:
    uses: defaultdict[str, set[Use]] = defaultdict(set)
    target = Use.ANSWER if config.get("doc_to_choice") is None else Use.LABEL
    for key in TEMPLATES:
        template = config.get(key)
        if not isinstance(template, str):
            continue
        # lm-eval takes a field's bare name as well as a template.
        whole = {"doc_to_choice": Use.CHOICES, "doc_to_target": target}.get(key, Use.TEXT)
        if template in names:
            uses[template].add(whole)
            continue
        with suppress(jinja2.TemplateSyntaxError):  # lm-eval reports a bad template.
            for name, use in _template_uses(jinja2.Environment().parse(template), whole):
                uses[name].add(use)
    return uses


def _template_uses(parent: nodes.Node, printed: Use) -> Iterator[tuple[str, Use]]:
    """Yields each field in a template with its use. `printed` is the use of a field that is the whole output."""
    for child in parent.iter_child_nodes():
        if isinstance(child, nodes.Name):
            is_whole = isinstance(parent, nodes.Output) and len(parent.nodes) == 1
            yield child.name, printed if is_whole else _use(child, parent)
        else:
            yield from _template_uses(child, printed)


def _use(field: nodes.Name, parent: nodes.Node) -> Use:
    constants = [constant.value for constant in parent.find_all(nodes.Const)]
    match parent:
        case nodes.Getitem():
            return Use.STRUCTURE if parent.node is field else Use.NUMBER
        case nodes.Getattr():
            return Use.TEXT if hasattr(str, parent.attr) and parent.attr != "index" else Use.STRUCTURE
        case nodes.For() | nodes.Operand(op="in" | "notin"):
            return Use.STRUCTURE
        case nodes.Filter() if parent.name in (*LIST_FILTERS, *NUMBER_FILTERS, "length"):
            return Use.NUMBER if parent.name in NUMBER_FILTERS else Use.STRUCTURE
        case nodes.If() | nodes.CondExpr() if parent.test is field:
            return Use.TRUTH
        case nodes.Not() | nodes.And() | nodes.Or() | nodes.Test():
            return Use.TRUTH
        case nodes.Compare() | nodes.Operand() | nodes.BinExpr() | nodes.Neg() | nodes.Slice():
            if any(isinstance(value, str) for value in constants):
                return Use.TEXT
            return Use.NUMBER if constants or not isinstance(parent, nodes.Add) else Use.STRUCTURE
        case nodes.Assign():
            return Use.STRUCTURE
    return Use.TEXT


def _column(values: list[Any], uses: set[Use]) -> list[Any]:
    if any(isinstance(value, Cell) for value in values):
        values = _parsed(values, uses)
    if Use.NUMBER in uses:
        return [float(value) if isinstance(value, Number) else value for value in values]
    return _settled(values, Use.CHOICES in uses, MAX_DEPTH)


def _parsed(cells: list[str], uses: set[Use]) -> list[Any]:
    """Parses a table's column as the type that the task needs. It stays text unless every non-empty cell parses."""
    filled = [cell for cell in cells if cell.strip()]
    readers = [
        (parse_structure, {Use.STRUCTURE, Use.CHOICES, Use.LABEL}),
        (_texts, {Use.ANSWER}),
        (_truth, {Use.TRUTH, Use.NUMBER, Use.LABEL}),
        (_number if Use.NUMBER in uses else _plain_number, {Use.NUMBER, Use.LABEL, Use.TRUTH}),
    ]
    for read, needed_for in readers:
        if filled and (not uses or uses & needed_for) and all(read(cell) is not None for cell in filled):
            return [read(cell) for cell in cells]
    return [str(cell) for cell in cells]


def _texts(cell: str) -> list[str] | None:
    found = parse_structure(cell)
    return found if isinstance(found, list) and all(isinstance(item, str) for item in found) else None


def _truth(cell: str) -> bool | None:
    return {"true": True, "false": False}.get(cell.strip().lower())


def _number(cell: str) -> int | float | None:
    with suppress(ValueError, RecursionError):
        if type(value := json.loads(cell)) in (int, float):
            return value
    return None


def _plain_number(cell: str) -> int | float | None:
    """Returns the cell's number if that prints exactly as the cell was typed, and else None."""
    value = _number(cell)
    return value if str(value) == cell.strip() else None


def _settled(values: list[Any], as_text: bool, depth: int) -> list[Any]:
    """Returns a column's values in a form that Arrow won't alter. Arrow gives all values at one path in a field the
    same type, so they become text if that type would change how any is printed, as 2 becomes 2.0 beside 2.5."""
    present = [value for value in values if value is not None]
    if not present or not depth:
        return values
    if all(isinstance(value, list) for value in present):
        items = iter(_settled([item for value in present for item in value], as_text, depth - 1))
        return [value and [next(items) for _ in value] for value in values]
    if all(isinstance(value, dict) for value in present):
        keys = dict.fromkeys(key for value in present for key in value)
        inner = {key: _settled([(value or {}).get(key) for value in values], as_text, depth - 1) for key in keys}
        return [value and {key: inner[key][row] for key in value} for row, value in enumerate(values)]
    if any(isinstance(value, list | dict) for value in present):
        return values
    kinds = {float if isinstance(value, float) else type(value) for value in present}
    if as_text or len(kinds) > 1 or any(map(_would_change, present)):
        return [None if value is None else as_typed(value) for value in values]
    return [float(value) if isinstance(value, Number) else value for value in values]


def _would_change(value: Any) -> bool:
    if isinstance(value, Number):
        return value.spelling != repr(float(value))
    return isinstance(value, int) and not -(2**63) <= value < 2**63
