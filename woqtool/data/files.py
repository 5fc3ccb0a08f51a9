"""Finds and reads the user's data files. Numbers and table cells keep their original spelling."""

import ast
import csv
import io
import json
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from woqtool.base.errors import InputError, first_line

MAX_DATA_BYTES = 512_000_000
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
CUSTOMARY_NAMES = {"lambada_openai": "lambada_test.jsonl", "wikitext": "wiki.test.raw"}
WIKI_TITLE = re.compile(r"^(?= ?= [^=\n][^\n]* = ?$)", re.MULTILINE)
JSON_RECORDS = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]{1,100}"\s*:')
DELIMITERS = ",;\t|"
NOT_A_SPACE = re.compile(r"\S")

Record = dict[str, Any]


class Cell(str):
    """The text of a table's cell. Only the code that uses the column knows whether it means a number or a list."""


class Number(float):
    """A JSON number with a fraction or an exponent, which keeps its spelling: `1.50` is not the answer `1.5`."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def as_typed(value: Any) -> str:
    """Returns a number, a boolean or a date as its file spells it."""
    if isinstance(value, Number):
        return value.spelling
    return json.dumps(value) if isinstance(value, bool) else str(value)


def parse_structure(text: str) -> list[Any] | dict[str, Any] | None:
    """Reads a list or a mapping, written as JSON or as pandas writes it. Returns None for any other text."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=Number)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of a backslash that escapes nothing
        found = ast.literal_eval(text.strip())
        return found if isinstance(found, list | dict) else None
    return None


def find_data(task: str, given: Mapping[str, Path]) -> Path | None:
    """Returns the task's file from --data, or else the file in WOQ_DATA_DIR that is named for the task, if any."""
    if task in given:
        return given[task]
    if not (setting := os.environ.get("WOQ_DATA_DIR")):
        return None
    folder = Path(setting).expanduser()
    if not folder.is_dir():
        raise InputError(f"WOQ_DATA_DIR is {setting}, which is not a folder. Fix it, or unset it.")
    present = {path.name.lower(): path for path in sorted(folder.iterdir())}
    names = [CUSTOMARY_NAMES.get(task, ""), *(task.lower() + suffix for suffix in (*RECORD_SUFFIXES, ".txt"))]
    return next((present[name] for name in names if name in present), None)


def read_records(path: Path, task: str) -> list[Record]:
    """A plain text file has one record for each line, or for each article if the task is wikitext."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        records = _parquet_records(path)
    elif suffix in (".csv", ".tsv"):
        records = _table_records(path, "," if suffix == ".csv" else "\t")
    elif suffix in RECORD_SUFFIXES:
        records = _json_records(path)
    elif task == "wikitext":
        records = [{"page": page} for page in WIKI_TITLE.split(read_plain(path)) if page.strip()]
    else:
        records = [{"text": line.strip()} for line in read_plain(path).split("\n") if line.strip()]
    if not records:
        raise InputError(f"{path} holds no data. Give a file with at least one passage.")
    return records


def read_plain(path: Path) -> str:
    text = _decode(path)
    if JSON_RECORDS.match(text):
        kind, suffix = ("a JSON array", ".json") if text.lstrip().startswith("[") else ("JSON Lines", ".jsonl")
        raise InputError(f"{path} looks like {kind}, and its name says plain text. Rename it to end in {suffix}.")
    return text


def read_passages(path: Path, task: str) -> list[str]:
    passages = []
    for number, record in enumerate(read_records(path, task), 1):
        text = next((value for key, value in record.items() if key.strip().lower() == "text"), None)
        if not isinstance(text, str):
            raise InputError(
                f"Record {number} of {path} has no text in a field named text. Its fields are: {', '.join(record)}."
            )
        passages.append(text)
    return passages


def read_text(path: Path) -> str:
    """Returns a plain text file as it is, or the texts of a file of records with blank lines between them."""
    return "\n\n".join(read_passages(path, "")) if path.suffix.lower() in RECORD_SUFFIXES else read_plain(path)


def _require_size(path: Path) -> None:
    if path.stat().st_size > MAX_DATA_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_DATA_BYTES:,} bytes for a data file. Give a part of it.")


def _decode(path: Path) -> str:
    _require_size(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


def _json_records(path: Path) -> list[Record]:
    """Parses one array of JSON objects, or consecutive objects, each of which may span several lines."""
    text = _decode(path)
    values: list[Any] = []
    decoder = json.JSONDecoder(parse_float=Number)
    end = 0
    while found := NOT_A_SPACE.search(text, end):
        position = found.start()
        try:
            value, end = decoder.raw_decode(text, position)
            if "\\ud" in text[position:end].lower():  # half a surrogate pair would crash a tokenizer
                json.dumps(value, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            is_array = not values and text[position] == "["
            line = text.count("\n", 0, getattr(error, "pos", position) if is_array else position) + 1
            raise InputError(
                f"Line {line} of {path} is not valid JSON ({getattr(error, 'msg', first_line(error))}). "
                "Write one object a line, or one array of objects."
            ) from error
        values.append(value)
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise InputError(f'Record {number} of {path} is not a JSON object. Write each as {{"text": "..."}}.')
    return values


def _table_records(path: Path, usual_delimiter: str) -> list[Record]:
    """Parses CSV or TSV. The delimiter is inferred from the header, since European spreadsheets write semicolons."""
    text = re.sub(r"\Asep=.\n", "", _decode(path))  # Excel's optional first line
    header = text.lstrip("\n ").partition("\n")[0]
    delimiter = max(usual_delimiter + DELIMITERS, key=header.count)
    csv.field_size_limit(MAX_DATA_BYTES)
    # A space after a delimiter is part of the cell, unless the header has one after every delimiter.
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        rows = [row for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path} is not a valid table ({first_line(error)}). Check its quotes.") from error
    for number, row in enumerate(rows[1:], 1):
        if len(row) != len(rows[0]):
            raise InputError(
                f"Record {number} of {path} has {len(row)} fields, and the header has {len(rows[0])}. "
                f"Separate fields with {delimiter!r}, and quote those that contain it."
            )
    names = [name.strip() for name in rows[0]] if rows else []
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named {twice}. Rename or remove one.")
    return [dict(zip(names, map(Cell, row), strict=True)) for row in rows[1:]]


def _parquet_records(path: Path) -> list[Record]:
    import pyarrow.parquet

    _require_size(path)
    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file ({first_line(error)}). Export it again.") from error
