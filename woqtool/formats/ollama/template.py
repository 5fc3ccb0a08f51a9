"""Derives Ollama's Go template from how a model's chat template renders probes, and validates it on other probes.

Ollama can't run Jinja. Nothing here depends on how the Jinja is written, or on the model's family.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from woqtool.formats.ollama import turns
from woqtool.formats.ollama.go import date_spellings, quoted
from woqtool.formats.ollama.replies import reply_parsing
from woqtool.formats.ollama.rules import CutProbe, Rules, Step, cut
from woqtool.formats.ollama.source import PROBE_DAY, SourceTemplate
from woqtool.formats.ollama.tool_rules import learn_tools
from woqtool.formats.ollama.turns import NO_THINKING, Chat, Walk
from woqtool.tokenization.embedded import EmbeddedTokenizer

ANOTHER_DAY = date(2052, 2, 14)  # Rendering on a second day reveals a date that was learned as fixed text.
LONG_CHATS, ROUNDS = 260, 3  # With these, learning a template from llama.cpp's source takes a few seconds.
SHORTEST_DATE = 4  # in characters. A shorter date may appear in a prompt by chance.
CALLS = "tool calls"


@dataclass(frozen=True)
class GoTemplate:
    text: str | None  # None if not even a lone question could be matched
    parser: str | None
    differences: list[str]  # sentences for the model card


def derive_template(tokenizer: EmbeddedTokenizer, added: str) -> GoTemplate:
    """Translates the tokenizer's chat template. `added` is the text of the token that Ollama puts before a prompt."""
    source = SourceTemplate(tokenizer, added)
    if source.ask() is None:
        return GoTemplate(None, None, ["The chat template refuses a plain question, so Ollama picks its own."])
    learner = _Learner(source)
    rules, differences = learner.learn()
    if not learner.matches(rules, source.question):
        return GoTemplate(None, None, ["The chat template could not be translated, so Ollama picks its own."])
    if not learner.matches(rules, source.question, ANOTHER_DAY):
        differences.append("The prompt has a fixed date or time, where the source's has the present one.")
    if edits := source.other_edits():
        differences.append(f"A message that holds {' or '.join(edits)} is passed on as it is. The source edits it.")
    replies = reply_parsing(source, learner.tool_list.tools)
    differences += [*learner.tool_list.differences, *replies.differences]
    return GoTemplate((replies.hints + _go_template(source, rules)).strip(), replies.parser, differences)


class _Learner:
    def __init__(self, source: SourceTemplate) -> None:
        self._source = source
        self.tool_list = learn_tools(source)

    def learn(self) -> tuple[Rules, list[str]]:
        """Returns the rules, with a sentence on the chats that they still get wrong, if there are any."""
        examples: list[CutProbe] = []
        chats = self._chats(LONG_CHATS)
        for _ in range(ROUNDS):  # If validation fails, its chats become examples, and new ones are drawn.
            for chat in chats:
                if (text := self._source.render(chat)) is not None:
                    steps = self._steps(chat, PROBE_DAY)
                    examples.append((steps, cut(text, steps)))
            rules = Rules.learned(examples)
            chats = self._chats(LONG_CHATS)
            if not (wrong := self._mismatched(rules, chats)):
                break
        unpadded = self._chats(LONG_CHATS // 4, padded=False)
        return rules, _describe_mismatches(chats + unpadded, wrong + self._mismatched(rules, unpadded))

    def matches(self, rules: Rules, chat: Chat, day: date = PROBE_DAY) -> bool:
        """Whether the rules give the source's prompt. A chat that the source refuses counts as a match."""
        text = self._source.render(chat, day)
        return text is None or text == rules.render(self._steps(chat, day))

    def _mismatched(self, rules: Rules, chats: Sequence[Chat]) -> list[Chat]:
        possible = (chat for chat in chats if self.tool_list.tools or CALLS not in _traits(chat))
        return [chat for chat in possible if not self.matches(rules, chat)]

    def _chats(self, long_count: int, padded: bool = True) -> list[Chat]:
        source = self._source
        return source.probes.chats(self.tool_list.tools, source.modes, source.habits, long_count, padded)

    def _steps(self, chat: Chat, day: date) -> list[Step]:
        dates = (item for form in self._source.date_forms for item in date_spellings(form, day).items())
        shared = [{slot: text} for slot, text in dates if len(text) >= SHORTEST_DATE]
        shared += [self.tool_list.spellings] if chat.tools else []
        return list(Walk(chat, self._source.habits, shared).steps())


def _go_template(source: SourceTemplate, rules: Rules) -> str:
    """Returns the whole Go template, which refuses the same kinds of message as the source's template."""
    parts = [turns.opening(source.habits)]
    if source.render(Chat(source.probes.messages("su"))) is None:
        parts.append("{{- if $hasSystem }}" + _refusal("system message") + "{{ end }}\n")
    refusals = {kind: _refusal(f"{kind} message here") for kind in ("system", "tool", "assistant")}
    parts.append(rules.fill(turns.SKELETON, turns.optional_parts(source.habits) | refusals))
    parts += [f"{{{{- define {quoted(name)} }}}}\n{body}\n{{{{- end }}}}\n" for name, body in rules.helpers().items()]
    return "".join(parts)


def _refusal(what: str) -> str:
    """Returns Go that fails. The only way is to call a template that doesn't exist, whose name Ollama reports."""
    return f"{{{{- template {quoted(f'This model takes no {what}')} . }}}}"


def _describe_mismatches(chats: Sequence[Chat], wrong: Sequence[Chat]) -> list[str]:
    """Names the kinds of chat whose prompt came out wrong, with the kind that fails most often first."""
    totals = Counter(trait for chat in chats for trait in _traits(chat))
    named = []
    left = [_traits(chat) for chat in wrong]
    while left:
        counts = Counter(trait for traits in left for trait in traits)
        named.append(max(counts, key=lambda trait: counts[trait] / totals[trait]))
        left = [traits for traits in left if named[-1] not in traits]
    return [f"The prompt differs from the source's in some chats with {', or with '.join(named)}."] if named else []


def _traits(chat: Chat) -> tuple[str, ...]:
    """Returns the kinds that a chat belongs to, in the words of the model card."""
    messages = chat.messages
    traits = {
        "a system prompt": messages[0]["role"] == "system",
        "a later system message": any(message["role"] == "system" for message in messages[1:]),
        "tools": bool(chat.tools),
        CALLS: any("tool_calls" in message for message in messages),
        "several calls at once": any(len(message.get("tool_calls", ())) > 1 for message in messages),
        "text beside a call": any("tool_calls" in message and message["content"] for message in messages),
        "earlier thinking": any("thinking" in message or "</" in message["content"] for message in messages),
        "thinking switched off": chat.mode == NO_THINKING,
        "a level of thinking": chat.mode not in (None, NO_THINKING),
        "an answer to continue": messages[-1]["role"] == "assistant",
    }
    return tuple(name for name, holds in traits.items() if holds) or ("several turns",)
