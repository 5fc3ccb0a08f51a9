"""Learns how a chat template writes its list of tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from woqtool.formats.ollama.go import Slot, Spellings
from woqtool.formats.ollama.rules import Rules, cut, shared_end, shared_start
from woqtool.formats.ollama.source import SourceTemplate
from woqtool.formats.ollama.tools import SKELETON, Tool, tool_steps

LEARNED_LISTS, CHECKED_LISTS = 400, 30  # enough for each type of parameter to occur before each kind of step
UNTRANSLATED = "The chat template's list of tools could not be translated, so a request with tools is refused."
LOST_IN_OLLAMA = (
    "The parameters of a tool and the arguments of a call are sorted by name. Keywords of a schema that Ollama doesn't "
    "know, such as default and minimum, are dropped, and the rest come in a fixed order."
)


@dataclass(frozen=True)
class ToolList:
    """How a chat template writes a list of tools. `tools` is empty if it writes none, or if it can't be translated."""

    tools: Sequence[Tool] = ()  # the tools to offer in the probes of conversations
    spellings: Spellings = field(default_factory=dict)  # the slot that prints those tools, with its text
    differences: Sequence[str] = ()


def learn_tools(source: SourceTemplate) -> ToolList:
    offered = source.probes.tools(2)
    if source.ask(tools=offered) in (None, source.ask()):
        return ToolList()
    lists = [offered, *(source.probes.tools(1 + number % 3) for number in range(LEARNED_LISTS))]
    walks = [(list(tool_steps(tools)), text) for tools in lists if (text := source.ask(tools=tools))]
    cuts = [cut(text, steps) for steps, text in walks]
    # What all the prompts have before their first tool and after their last one belongs to the conversation.
    start = list(takewhile(lambda piece: isinstance(piece, str), shared_start([patterns[0] for patterns in cuts])))
    end = shared_end([patterns[-1] for patterns in cuts])
    inner = [[patterns[0][len(start) :], *patterns[1:-1], patterns[-1][: -len(end) or None]] for patterns in cuts]
    rules = Rules.learned((steps, patterns) for (steps, _), patterns in zip(walks, inner, strict=True))

    def matches(tools: Sequence[Tool]) -> bool:
        return source.ask(tools=tools) in (None, "".join(map(str, [*start, rules.render(tool_steps(tools)), *end])))

    if not matches(offered):
        return ToolList(differences=[UNTRANSLATED])
    differences = [LOST_IN_OLLAMA]
    accented = {**offered[0], "function": {**offered[0]["function"], "description": "é"}}
    if not all(matches([accented, *source.probes.tools(2)]) for _ in range(CHECKED_LISTS)):
        differences.append("The prompt describes some tools otherwise than the source's does.")
    elif Slot("$name") in rules.slots():
        differences.append("A tool's parameter is described without the objects and unions that are nested in it.")
    helpers = (*rules.helpers().items(), ("tools", rules.fill(SKELETON, {}).strip()))
    slot = Slot('template "tools" $.Tools', helpers)
    return ToolList(offered, {slot: rules.render(tool_steps(offered)) or ""}, differences)
