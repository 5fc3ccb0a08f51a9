"""A text of any length with facts placed in it, for `long_fidelity`.

The built-in text is a depot's logbook, made from the sentence patterns in logbook.json, which a model wrote. Its style
is the same at every depth, so depths can be compared. Its entries refer back to earlier ones anywhere in the text, so
every prediction can depend on distant context.
"""

import json
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, product
from os.path import commonprefix
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError
from woqtool.tokenization.interface import Tokenizer, leading_tokens

CHARACTERS_PER_TOKEN = 6  # more than any tokenizer fits into a token of the logbook, on average
FACTS_REACH = 0.6  # Facts are spread over this first part of the text.
COLOURS = ("amber", "violet", "silver", "scarlet", "ivory", "copper")
OBJECTS = ("vault", "locker", "cabinet", "turnstile")

Logbook = dict[str, Any]  # sentence patterns, and the words that fill them


@dataclass(frozen=True)
class Fact:
    subject: str
    code: str

    @property
    def question(self) -> str:
        return f"What is the access code of the {self.subject}? Answer with the number only."

    def tokens(self, tokenizer: Tokenizer) -> tuple[list[int], slice]:
        """Returns the fact as a paragraph, and the place of the code in it."""
        opening = f"The access code of the {self.subject} is"
        before, through, whole = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (opening, f"{opening} {self.code}", f"{opening} {self.code}.\n\n")
        )
        return whole, slice(len(commonprefix([before, through])), len(through))  # noqa: RUF071 (these are no paths)


def built_in_logbook() -> Logbook:
    return json.loads(Path(__file__).with_name("logbook.json").read_text(encoding="utf-8"))


def some_facts(number: int) -> list[Fact]:
    chance = random.Random(1)
    subjects = [f"{colour} {thing}" for colour, thing in product(COLOURS, OBJECTS)]
    codes = chance.sample(range(10_000, 100_000), len(subjects))
    return list(map(Fact, chance.sample(subjects, len(subjects)), map(str, codes)))[:number]


def text_with_facts(text: str | Logbook, facts: list[Fact], tokenizer: Tokenizer, length: int) -> list[int]:
    """Returns `length` tokens of the user's text or of the logbook. Each fact follows a line's end if one is near."""
    stated = [fact.tokens(tokenizer)[0] for fact in facts]
    wanted = length - sum(map(len, stated))
    filler = leading_tokens(text if isinstance(text, str) else _written(text, wanted), tokenizer, wanted)
    if len(filler) < wanted:
        raise InputError(
            f"The text for long_fidelity has {len(filler):,} tokens, and the context needs {wanted:,}. "
            "Give a longer text, or a lower --context."
        )
    step = int(FACTS_REACH * wanted / max(len(facts), 1))
    tokens: list[int] = []
    taken = 0
    for index, fact in enumerate(stated):
        near = range(index * step, (index + 1) * step)
        cut = next((place + 1 for place in near if tokenizer.decode([filler[place]]).endswith("\n")), near.start)
        tokens += filler[taken:cut] + fact
        taken = cut
    return tokens + filler[taken:]


def _written(logbook: Logbook, tokens: int) -> str:
    parts, size = [], 0
    for entry in _entries(logbook):
        if size > CHARACTERS_PER_TOKEN * tokens:
            break
        parts.append(entry)
        size += len(entry)
    return "".join(parts)


def _entries(logbook: Logbook) -> Iterator[str]:
    chance = random.Random(0)
    orders: list[Mapping[str, object]] = []

    def words() -> dict[str, object]:
        drawn = {name: chance.choice(choices) for name, choices in logbook["words"].items()}
        return drawn | {"count": chance.randint(3, 60), "order": chance.randint(1000, 9999)}

    for day in count(1):
        orders.append(words())
        sentences = [
            chance.choice(logbook["weather"]).format(**words()),
            chance.choice(logbook["orders"]).format(**orders[-1]),
            *(pattern.format(**words()) for pattern in chance.sample(logbook["events"], 2)),
            chance.choice(logbook["recollections"]).format(**chance.choice(orders)),
        ]
        yield f"Day {day}. {' '.join(sentences)}\n\n"
