"""Values from a user's data file that remember how they were typed."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any, Self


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
