"""Reads a YAML file into plain values, and keeps each value's line number for error messages."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from woqtool.base.errors import InputError, first_line

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_ALIASES = 200
MAX_VALUES = 100_000  # with every alias expanded

Key = tuple[str | int, ...]


class _Loader(yaml.CSafeLoader):
    """libyaml's parser, since PyYAML's own takes a minute for a megabyte."""


class Dumper(yaml.SafeDumper):
    """A dumper that quotes every string that a YamlFile would read as another type."""


# PyYAML follows YAML 1.1, where 1e-3 is a string.
for _side in (_Loader, Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
    )


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Key, int] = {(): 1}
        self._values = 0
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give a recipe's path; `woq init` writes one to start from.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
        data = path.read_bytes()
        try:
            self._check_limits(data)
            self._loader = _Loader(data)
            root = self._loader.get_single_node()
            self.value: Any = None if root is None else self._build(root, ())
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            has_tab = any(b"\t" in text for text in data.splitlines()[line - 1 : line])
            hint = "Indent with spaces, not tabs." if has_tab else "Check its indentation and quotes."
            if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit of its own
                hint = f"It is over the limit of {MAX_DEPTH} levels of nesting."
            raise InputError(f"{path}:{line}: not valid YAML: {error.problem}. {hint}") from error
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not text ({first_line(error)}). Save it as UTF-8.") from error

    def error(self, key: Sequence[str | int], message: str) -> InputError:
        """Returns an error with the line of the value at `key`, or else that of the nearest enclosing value."""
        known = next(tuple(key[:size]) for size in range(len(key), -1, -1) if tuple(key[:size]) in self._lines)
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
        return InputError(f"{self.path}:{self._lines[known]}: {f'{name}: ' if name else ''}{message}")

    @contextmanager
    def errors_at(self, key: Key) -> Iterator[None]:
        """Adds the file, line and name of `key` to an InputError that the block raises."""
        try:
            yield
        except InputError as error:
            raise self.error(key, str(error)) from None

    def _check_limits(self, data: bytes) -> None:
        """Checks size and nesting on the parser's event stream, before any recursive code sees the file."""
        depth = aliases = 0
        for count, event in enumerate(yaml.parse(data, _Loader)):
            if count > 2 * MAX_VALUES:  # a value takes at most two events
                raise InputError(f"{self.path} is over the limit of {MAX_VALUES:,} values. Split it.")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH or aliases > MAX_ALIASES:
                line = getattr(event.start_mark, "line", 0) + 1
                raise InputError(
                    f"{self.path}:{line}: over the limit of {MAX_DEPTH} levels of nesting and {MAX_ALIASES} aliases. "
                    "Simplify it."
                )

    def _build(self, node: yaml.Node, key: Key) -> Any:
        self._lines.setdefault(key, node.start_mark.line + 1)
        self._values += 1
        if self._values > MAX_VALUES or len(key) > MAX_DEPTH:
            raise self.error(key[:1], f"aliases expand past the limit of {MAX_VALUES:,} values, {MAX_DEPTH} deep.")
        if isinstance(node, yaml.SequenceNode) and node.tag.endswith(":seq"):
            return [self._build(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode) and node.tag.endswith(":map"):
            return self._build_mapping(node, key)
        if isinstance(node, yaml.ScalarNode) and node.tag.endswith(":timestamp"):
            return node.value
        if not isinstance(node, yaml.ScalarNode) or not node.tag.endswith((":str", ":int", ":float", ":bool", ":null")):
            raise self.error(key, f"the tag {node.tag} is not allowed. Write plain values.")
        try:
            return self._loader.construct_object(node)
        except (ValueError, KeyError, IndexError) as error:
            raise self.error(key, "this value doesn't fit its type. Write plain values.") from error

    def _build_mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.error(key, "a key must be a plain name.")
            name, earlier = name_node.value, self._lines.get((*key, name_node.value))
            self._lines[*key, name] = name_node.start_mark.line + 1
            if name in own:
                raise self.error((*key, name), f"duplicate key; it is on line {earlier} too. Keep one.")
            own[name] = self._build(value_node, (*key, name))
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self.error((*key, "<<"), "only mappings can be merged.")
            own = defaults | own
        return own
