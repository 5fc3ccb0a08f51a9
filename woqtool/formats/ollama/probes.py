"""Makes up probes: conversations and lists of tools in which every value is a unique marker. A seed fixes them."""

import itertools
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from woqtool.tokenization.samples import tool, tool_call

Tool = Mapping[str, Any]

TYPES = ("string", "integer", "number", "boolean", "object", "array")
# A word or a number that no template holds. The word has nine letters and digits, as Mistral's ids of tool calls must.
MARKER = re.compile(r"Zq\d{5}qZ|73\d{5}19")
# A shape has a letter for each turn: u for the user, a for the assistant, t for the assistant with thinking, c for one
# tool call with its result, p for parallel calls with their results, and s for a system message.
SHORT_SHAPES = ("u", "uau", "uc", "ua")
LONG_SHAPES = ("uauau", "utu", "ucau", "uauc", "ucc", "up", "upau", "uasu", "uaua", "uca", "uctu", "ucaucau", "ututu")
# This has more line breaks than a template writes beside a message, so that each way of trimming looks different.
PADDED = "\n\n\n\n\t{}\t\n\n\n\n"


@dataclass(frozen=True)
class Chat:
    """One request, with its messages in the form that transformers takes."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    mode: str | None = None  # a key of `turns.MODES`


@dataclass(frozen=True)
class Habits:
    """What a chat template does that changes a chat's steps, and not only their patterns. rules.py defines both."""

    switches: Sequence[str] = ()  # words in a system prompt that set a mode, as SmolLM3's /no_think does
    inline_tags: tuple[str, str] | None = None  # the tags by which the template finds thinking in an earlier answer
    first_call_only: bool = False  # whether the template prints only a message's first call, as gpt-oss's does
    pairs_by_id: bool = True  # whether the template finds a result's call by its id


class Probes:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._numbers = itertools.cycle(range(100_000))
        self._habits, self._padded = Habits(), True

    def word(self) -> str:
        """Returns a new marker. Later markers sort after earlier ones, because Ollama sorts the keys of a mapping."""
        return f"Zq{next(self._numbers):05}qZ"

    def tools(self, count: int) -> list[Tool]:
        return [self._tool() for _ in range(count)]

    def chats(
        self, tools: Sequence[Tool], modes: Sequence[str], habits: Habits, long_count: int, padded: bool
    ) -> list[Chat]:
        """Returns every short shape under every setting, and `long_count` longer shapes under random settings. Probes
        without padding hide how a template trims, so they can validate rules but can't be learned from."""
        self._habits, self._padded = habits, padded
        systems = [None, "", PADDED, *habits.switches, *(PADDED.format("{}" + switch) for switch in habits.switches)]
        settings = list(itertools.product(systems, [(), tools] if tools else [()], [None, *modes]))
        shapes = itertools.islice(itertools.cycle(LONG_SHAPES), long_count)
        drawn = [(shape, self._random.choice(settings)) for shape in shapes]
        chats = []
        for shape, (system, offered, mode) in [*itertools.product(SHORT_SHAPES, settings), *drawn]:
            start = [] if system is None else [{"role": "system", "content": system.replace("{}", self.word())}]
            chats.append(Chat([*start, *self.messages(shape)], offered, mode))
        self._habits, self._padded = Habits(), True
        return chats

    def messages(self, shape: str) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        for letter in shape:
            if letter in "cp":
                messages += self._calls(1 if letter == "c" else self._random.choice((2, 3)))
            elif letter == "t" and (tags := self._habits.inline_tags) and self._random.random() < 0.6:
                opening = self._random.choice([tags[0], ""])
                text = f"{opening}{self._text()}{tags[1]}{self._text()}"
                messages.append({"role": "assistant", "content": text})
            else:
                role = {"u": "user", "s": "system"}.get(letter, "assistant")
                messages.append({"role": role, "content": self._text()} | (self._thinking() if letter == "t" else {}))
        return messages

    def _text(self) -> str:
        return PADDED.format(self.word()) if self._padded else f"{self.word()} é"

    def _thinking(self) -> dict[str, str]:
        """Returns a message's thinking under each of the three keys that templates read."""
        return dict.fromkeys(("thinking", "reasoning_content", "reasoning"), self._text())

    def _calls(self, count: int) -> list[dict[str, Any]]:
        draw = self._random
        calls = [tool_call(self.word(), self.word(), self._arguments()) for _ in range(count)]
        asking = {"role": "assistant", "content": self._text() if draw.random() < 0.4 else "", "tool_calls": calls}
        # A result gets another id than its call if the template allows it, to show which id is printed where.
        results = [
            {"role": "tool", "content": self._text(), "name": call["function"]["name"]}
            | {"tool_call_id": call["id"] if self._habits.pairs_by_id else self.word()}
            for call in calls
        ]
        return [asking | (self._thinking() if draw.random() < 0.4 else {}), *results]

    def _arguments(self) -> dict[str, Any]:
        def value() -> Any:
            number = int(f"73{next(self._numbers):05}19")
            return self._random.choice([self._text(), self._text(), number, True, False, [self.word(), {"a": None}]])

        return {self.word(): value() for _ in range(self._random.choice((0, 1, 1, 2, 3)))}

    def _tool(self) -> Tool:
        draw, name, description = self._random, self.word(), self.word()
        fields = {self.word(): self._parameter() for _ in range(draw.choice((0, 1, 2, 3)))}
        required = [field for field in fields if draw.random() < 0.5]
        schema = {"type": "object", "properties": fields} | ({"required": required} if required else {})
        return tool(name, description, schema)

    def _parameter(self) -> dict[str, Any]:
        """Returns a random parameter's schema, with its keys in the order in which Ollama keeps them."""
        draw = self._random
        field: dict[str, Any] = {"type": draw.choice((*TYPES, "string", "array"))}
        if field["type"] == "array":
            field["items"] = {"type": draw.choice(TYPES[:4])}
        if draw.random() < 0.7:
            field["description"] = self.word()
        if field["type"] == "string" and draw.random() < 0.5:
            field["enum"] = [self.word() for _ in range(draw.choice((1, 2, 3)))]
        return field
