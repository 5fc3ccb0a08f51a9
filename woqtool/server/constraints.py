"""Constrains an answer, or a tool call within it, to a JSON Schema, by masking the tokens that can't come next."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import first_line
from woqtool.server.errors import ApiError, unsupported
from woqtool.server.json_schemas import Schema, arguments_schema, enforceable
from woqtool.server.schema import Function
from woqtool.server.settings import MAX_SCHEMA_CHARACTERS
from woqtool.server.vocabulary import Vocabulary

# With free white space, a small model can write line breaks for ever.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
INDENTED = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}  # for an answer that the client began in its own layout
GAP = r"/[ \n]{1,2}/?"  # the white space between the marker that opens a call and its JSON


@dataclass
class Constraint:
    matcher: llguidance.LLMatcher
    guidance: llguidance.LLTokenizer
    optional: int | None  # the token that opens a call, which may come first only if it would have won without the mask

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped() and not self.matcher.is_error()

    def copy(self) -> "Constraint":
        return replace(self, matcher=self.matcher.deep_copy())

    def after(self, text: str) -> "Constraint | None":
        """Returns a copy that has read `text`, or None if nothing valid starts with it."""
        matcher = self.matcher.deep_copy()
        fits = not text or matcher.consume_tokens(self.guidance.greedy_tokenize(text))
        return Constraint(matcher, self.guidance, None) if fits else None

    def apply(self, logits: NDArray[np.float32]) -> None:
        allowed = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self.matcher.is_error():
            raise ApiError("The schema is too complex to enforce. Simplify it.", "response_format")
        is_allowed = allowed[: len(logits)] == 1
        if self.optional is not None:
            # A model that would have answered in prose must begin the JSON instead, and not call a tool again.
            is_other = np.arange(len(logits)) != self.optional
            logits[is_other] += logits[is_other].max() - logits[is_other & is_allowed].max()
        logits[~is_allowed] = -np.inf

    def accept(self, token: int) -> bool:
        """Consumes the token, and returns whether the value is complete."""
        self.matcher.consume_token(token)
        self.optional = None
        return self.is_complete


class Grammar:
    """Gathers a request's schemas under one root, and compiles constraints that refer to them."""

    def __init__(self, vocabulary: Vocabulary, param: str) -> None:
        self._vocabulary, self._param = vocabulary, param
        self._definitions: dict[str, Schema] = {}
        self._characters = 0

    def value(self, schema: Schema, is_strict: bool) -> Schema:
        """Adds the schema to the grammar's definitions, and returns a $ref to it."""
        name = f"s{len(self._definitions)}"
        self._characters += len(json.dumps(schema))
        if self._characters > MAX_SCHEMA_CHARACTERS:
            raise ApiError(f"The schemas are over the limit of {MAX_SCHEMA_CHARACTERS:,} characters.", self._param)
        try:
            self._definitions[name] = enforceable(schema, f"#/$defs/{name}", is_strict)
        except (TypeError, ValueError) as error:
            raise ApiError(f"The schema can't be read: {first_line(error)}.", self._param) from error
        return {"$ref": f"#/$defs/{name}"}

    def arguments(self, function: Function) -> Schema:
        return self.value(arguments_schema(function.parameters), function.strict)

    def call(self, functions: Sequence[Function], key: str = "arguments") -> Schema:
        """Returns the schema of a call of one of the functions, which has its arguments under `key`."""
        calls = ({"name": {"const": function.name}, key: self.arguments(function)} for function in functions)
        closed = {"type": "object", "required": ["name", key], "additionalProperties": False}
        return {"anyOf": [closed | {"properties": call} for call in calls]}

    def json(self, schema: Schema, layout: dict[str, Any] = ONE_LINE) -> str:
        """Returns the schema as an expression of llguidance's Lark dialect."""
        return f"%json {json.dumps({'x-guidance': layout, '$defs': self._definitions} | schema)}"

    def constraint(self, lark: str, optional: int | None = None) -> Constraint:
        if (guidance := self._vocabulary.guidance) is None:
            message = "llguidance can't read this model's tokenizer, so output can't be constrained."
            raise unsupported(self._param, message)
        matcher = llguidance.LLMatcher(guidance, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = first_line(ValueError(matcher.get_error()))
            raise ApiError(f"The schema can't be enforced: {cause}. Simplify it, or set strict to false.", self._param)
        return Constraint(matcher, guidance, optional)
