"""Learns from examples what a chat template writes at each step of a conversation, and expresses that in Go.

A step is one place where a value is printed, such as a user's message or the name of a tool call. In a probe every
value is a unique marker, so the rendered prompt can be cut after each value. The piece that ends with a step's value is
the step's pattern. A decision tree then finds which facts about a step, such as who spoke last, decide its pattern.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from woqtool.formats.ollama.go import Slot, Spellings, quoted
from woqtool.formats.ollama.probes import MARKER

# Patterns are compared a word at a time, so that a special token is never cut in two.
WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)

Pattern = tuple[str | Slot, ...]  # the words of fixed text, and the slots that print values
Facts = Mapping[str, bool]  # whether each Go condition holds. The likeliest causes come first, and so win ties.


@dataclass(frozen=True)
class Step:
    kind: str
    facts: Facts
    own: Sequence[Spellings]  # the step's values, which a template may leave out. Only the final step has none.
    others: Sequence[Spellings] = ()  # values from elsewhere in the conversation that the pattern may hold


CutProbe = tuple[Sequence[Step], Sequence[Pattern]]  # a probe's steps, and the pattern of each


@dataclass(frozen=True)
class Rule:
    """A node of a decision tree. It writes `before`, then the branch that `fact` selects, if any, and then `after`."""

    before: Pattern
    fact: str | None = None
    branches: "tuple[Rule, Rule] | None" = None  # the rule for when the fact holds, and the rule for when it doesn't
    after: Pattern = ()

    def pattern(self, facts: Facts) -> Pattern:
        middle = self.branches[not facts[self.fact]].pattern(facts) if self.branches and self.fact else ()
        return (*self.before, *middle, *self.after)

    def slots(self) -> Iterator[Slot]:
        yield from (piece for piece in (*self.before, *self.after) if isinstance(piece, Slot))
        for branch in self.branches or ():
            yield from branch.slots()

    def lines(self) -> list[str]:
        middle = []
        if self.branches:
            yes, no = ([f"  {line}" for line in branch.lines()] for branch in self.branches)
            test = self.fact if yes else f"not ({self.fact})"
            middle = [f"{{{{- if {test} }}}}", *yes, *(["{{- else }}"] if yes and no else []), *no, "{{- end }}"]
        return [*_actions(self.before), *middle, *_actions(self.after)]


@dataclass(frozen=True)
class Rules:
    """Two rules for each kind of step: one for the text before the step's first value, and one for the rest. The first
    depends mostly on the previous step, so learning the two apart keeps both small."""

    by_kind: Mapping[str, tuple[Rule, ...]]

    @classmethod
    def learned(cls, probes: Iterable[CutProbe]) -> "Rules":
        """Learns from the probes in which every marker was recognized as some step's value."""
        explained = (zip(steps, cuts, strict=True) for steps, cuts in probes if not any(map(_has_marker, cuts)))
        seen: defaultdict[str, dict[object, tuple[Facts, Pattern, Pattern]]] = defaultdict(dict)
        for step, pattern in chain.from_iterable(explained):
            own = {slot for spellings in step.own for slot in spellings}
            first = next((place for place, piece in enumerate(pattern) if piece in own), len(pattern))
            seen[step.kind][tuple(step.facts.values()), pattern] = step.facts, pattern[:first], pattern[first:]
        by_kind = {}
        for kind, distinct in seen.items():
            leads = [(facts, lead) for facts, lead, _ in distinct.values()]
            rests = [(facts, rest) for facts, _, rest in distinct.values()]
            by_kind[kind] = _rule(leads), _rule(rests)
        return cls(by_kind)

    def render(self, steps: Iterable[Step]) -> str | None:
        """Returns what the Go template will print for these steps, or None if it needs a value that a step lacks."""
        texts = []
        for step in steps:
            values = {slot: text for spellings in (*step.others, *step.own) for slot, text in spellings.items()}
            pattern = [piece for rule in self.by_kind.get(step.kind, ()) for piece in rule.pattern(step.facts)]
            if any(isinstance(piece, Slot) and piece not in values for piece in pattern):
                return None
            texts += [values[piece] if isinstance(piece, Slot) else piece for piece in pattern]
        return "".join(texts)

    def slots(self) -> list[Slot]:
        return [slot for rules in self.by_kind.values() for rule in rules for slot in rule.slots()]

    def helpers(self) -> dict[str, str]:
        return {name: body for slot in self.slots() for name, body in slot.helpers}

    def fill(self, skeleton: str, missing: Mapping[str, str]) -> str:
        """Puts each kind's rules where `skeleton` has a line `@kind`. `missing` has the Go for kinds without rules."""

        def replacement(found: re.Match[str]) -> str:
            indent, kind = found.groups()
            lines = [line for rule in self.by_kind.get(kind, ()) for line in rule.lines()]
            lines += [missing[kind]] if kind in missing and kind not in self.by_kind else []
            return "".join(f"{indent}{line}\n" for line in lines)

        return re.sub(r"^( *)@(\w+)\n", replacement, skeleton, flags=re.MULTILINE)


def cut(text: str, steps: Sequence[Step]) -> list[Pattern]:
    """Cuts a rendered probe into one pattern for each step. The pattern is empty if the step's value was left out."""
    patterns, start = [], 0
    for step in steps:
        places = [place for spellings in step.own if (place := _find(text, spellings, start))]
        end = max((place[1] for place in places), default=start) if step.own else len(text)
        patterns.append(_with_slots(text[start:end], [*step.own, *step.others]))
        start = end
    return patterns


def _has_marker(pattern: Pattern) -> bool:
    return any(isinstance(piece, str) and MARKER.search(piece) for piece in pattern)


def shared_start(patterns: Sequence[Pattern]) -> Pattern:
    columns = enumerate(zip(*patterns, strict=False))
    length = next((place for place, column in columns if len(set(column)) > 1), min(map(len, patterns)))
    return patterns[0][:length]


def shared_end(patterns: Sequence[Pattern]) -> Pattern:
    return shared_start([pattern[::-1] for pattern in patterns])[::-1]


def _find(text: str, spellings: Spellings, start: int = 0) -> tuple[int, int, Slot] | None:
    """Returns the start, end and slot of a value's longest spelling, since a trimmed text also matches in the whole."""
    for slot, spelled in sorted(spellings.items(), key=lambda item: -len(item[1])):
        if spelled.strip() and (place := text.find(spelled, start)) >= 0:
            return place, place + len(spelled), slot
    return None


def _with_slots(text: str, values: Sequence[Spellings]) -> Pattern:
    """Returns a text as a pattern. Longer values are replaced first, since a tool's JSON, say, holds its name."""
    if not (places := [place for spellings in values if (place := _find(text, spellings))]):
        return tuple(WORD.findall(text))
    start, end, slot = max(places, key=lambda place: place[1] - place[0])
    return (*_with_slots(text[:start], values), slot, *_with_slots(text[end:], values))


def _rule(examples: Sequence[tuple[Facts, Pattern]]) -> Rule:
    """Builds a decision tree, by splitting the examples on the fact that leaves the least entropy in their patterns."""
    patterns = [pattern for _, pattern in examples]
    before = shared_start(patterns)
    after = shared_end([pattern[len(before) :] for pattern in patterns])
    rest = [(facts, pattern[len(before) : len(pattern) - len(after)]) for facts, pattern in examples]
    counts = Counter(pattern for _, pattern in rest)
    varying = [fact for fact in rest[0][0] if len({facts[fact] for facts, _ in rest}) > 1]
    if len(counts) == 1 or not varying:  # If no fact separates the patterns, validation will report the mismatch.
        return Rule((*before, *counts.most_common(1)[0][0], *after))
    numbers = {pattern: number for number, pattern in enumerate(counts)}
    labelled = [(facts, numbers[pattern]) for facts, pattern in rest]

    def entropy(fact: str) -> float:
        sides = (Counter(label for facts, label in labelled if facts[fact] == holds) for holds in (True, False))
        return round(sum(-n * math.log(n / side.total()) for side in sides for n in side.values()), 9)

    fact = min(varying, key=entropy)
    yes, no = (_rule([example for example in rest if example[0][fact] == holds]) for holds in (True, False))
    return Rule(before, fact, (yes, no), after)


def _actions(pattern: Pattern) -> list[str]:
    """Returns a pattern as Go actions. Text is quoted, so that it can't be read as Go or as a Modelfile's command."""
    actions: list[str] = []
    for is_text, run in groupby(pattern, lambda piece: isinstance(piece, str)):
        texts = [piece if isinstance(piece, str) else piece.action for piece in run]
        actions += [quoted("".join(texts))] if is_text else texts
    return [f"{{{{- {action} }}}}" for action in actions]
