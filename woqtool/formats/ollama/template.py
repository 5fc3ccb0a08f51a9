"""Ollama can't run Jinja, so this module derives a Go template from how any chat template renders probes, and validates
it on other probes."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from woqtool.formats.ollama.go import date_spellings
from woqtool.formats.ollama.probes import Chat
from woqtool.formats.ollama.replies import reply_parsing
from woqtool.formats.ollama.rules import CutProbe, Rules, Step, cut
from woqtool.formats.ollama.source import PROBE_DAY, SourceTemplate
from woqtool.formats.ollama.tools import learn_tools
from woqtool.formats.ollama.turns import NO_THINKING, Walk, go_template
from woqtool.tokenization.embedded import EmbeddedTokenizer

ANOTHER_DAY = date(2052, 2, 14)  # Rendering on a second day reveals a date that was learned as fixed text.
LONG_CHATS, ROUNDS = 260, 3  # With these, learning a chat template from llama.cpp's repository takes a few seconds.
SHORTEST_DATE = 4  # in characters. A shorter date may appear in a prompt by chance.
CALLS = "tool calls"


def template_commands(tokenizer: EmbeddedTokenizer, added: str, notes: list[str]) -> str:
    """Returns a Modelfile's TEMPLATE and PARSER, and adds to `notes` where Ollama will differ from the source. `added`
    is the text of the token that Ollama puts before a prompt."""
    source = SourceTemplate(tokenizer, added)
    if source.ask() is None:
        notes.append("The chat template refuses a plain question, so Ollama picks its own.")
        return ""
    learner = _Learner(source)
    rules, mismatches = learner.learn()
    if not learner.matches(rules, source.question):
        notes.append("The chat template could not be translated, so Ollama picks its own.")
        return ""
    notes += mismatches
    if not learner.matches(rules, source.question, ANOTHER_DAY):
        notes.append("The prompt has a fixed date or time, where the source's has the present one.")
    if edits := source.other_edits():
        notes.append(f"A message that holds {' or '.join(edits)} is passed on as it is. The source edits it.")
    notes += learner.tool_list.differences
    hints, parser = reply_parsing(source, learner.tool_list.tools, notes)
    takes_system = source.render(Chat(source.probes.messages("su"))) is not None
    template = (hints + go_template(rules, source.habits, takes_system)).strip()
    return (f"PARSER {parser}\n" if parser else "") + f'TEMPLATE """{template}"""'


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
