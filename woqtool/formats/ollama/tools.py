"""Learns how a chat template writes its list of tools: each tool as JSON, or else field by field."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from woqtool.formats.ollama.go import Slot, Spellings, json_spellings
from woqtool.formats.ollama.probes import TYPES, Tool
from woqtool.formats.ollama.rules import Rules, Step, cut, shared_end, shared_start
from woqtool.formats.ollama.source import SourceTemplate

LEARNED_LISTS, CHECKED_LISTS = 400, 30  # enough for each type of parameter to occur before each kind of step
UNTRANSLATED = "The chat template's list of tools could not be translated, so a request with tools is refused."
LOST_IN_OLLAMA = (
    "The parameters of a tool and the arguments of a call are sorted by name. Keywords of a schema that Ollama doesn't "
    "know, such as default and minimum, are dropped, and the rest come in a fixed order."
)
# The Go that walks the tools. `Rules.fill` replaces each line `@kind` with the rules for that kind of step.
# Ollama puts `required` before `properties`, so $schema is rebuilt in the order that clients and transformers use.
SKELETON = r"""{{- $last := "" }}{{ $type := "" }}{{ $items := "" }}{{ $needed := false }}{{ $required := "" }}
{{- $lastType := "" }}{{ $lastItems := "" }}{{ $lastNeeded := false }}{{ $lastRequired := "" }}
{{- $hadChoices := false }}{{ $hadDescription := false }}
{{- range $tool := . }}
  {{- $f := $tool.Function }}{{ $p := $f.Parameters }}
  {{- $schema := printf "{\"type\":%s,\"properties\":%s" (json $p.Type) $p.Properties.String }}
  {{- $required = "" }}
  {{- if $p.Required }}{{ $required = json $p.Required }}
    {{- $schema = print $schema ",\"required\":" $required }}
  {{- end }}
  {{- if $p.Defs }}{{ $schema = print $schema ",\"$defs\":" (json $p.Defs) }}{{ end }}
  {{- $schema = print $schema "}" }}
  {{- $function := print "{\"name\":" (json $f.Name) }}
  {{- if $f.Description }}{{ $function = print $function ",\"description\":" (json $f.Description) }}{{ end }}
  {{- $function = print $function ",\"parameters\":" $schema "}" }}
  {{- $whole := print "{\"type\":\"function\",\"function\":" $function "}" }}
  @tool
  {{- $last = "tool" }}{{ $lastType = "" }}{{ $lastItems = "" }}{{ $lastRequired = $required }}
  {{- $lastNeeded = false }}{{ $hadChoices = false }}{{ $hadDescription = false }}
  {{- range $name, $field := $p.Properties }}
    {{- $type = $field.Type.String }}{{ $items = "" }}{{ $needed = false }}
    {{- if eq (printf "%T" $field.Items) "map[string]interface {}" }}
      {{- $items = print (index $field.Items "type") }}
    {{- end }}
    {{- range $p.Required }}{{ if eq . $name }}{{ $needed = true }}{{ end }}{{ end }}
    @parameter
    {{- $last = "parameter" }}{{ $lastType = $type }}{{ $lastItems = $items }}{{ $lastNeeded = $needed }}
    {{- $hadChoices = $field.Enum }}{{ $hadDescription = $field.Description }}
    {{- range $choice := $field.Enum }}
      @choice
      {{- $last = "choice" }}
    {{- end }}
  {{- end }}
{{- end }}
@end
"""


@dataclass(frozen=True)
class ToolList:
    """How a chat template writes a list of tools. `tools` is empty if it writes none, or if it can't be translated."""

    tools: Sequence[Tool]  # the tools to offer in the probes of conversations
    spellings: Spellings  # the slot that prints those tools, with its text
    differences: Sequence[str]


def learn_tools(source: SourceTemplate) -> ToolList:
    offered = source.probes.tools(2)
    if source.ask(tools=offered) in (None, source.ask()):
        return ToolList((), {}, ())
    lists = [offered, *(source.probes.tools(1 + number % 3) for number in range(LEARNED_LISTS))]
    walks = [(list(_steps(tools)), text) for tools in lists if (text := source.ask(tools=tools))]
    cuts = [cut(text, steps) for steps, text in walks]
    # What all the prompts have before their first tool and after their last one belongs to the conversation.
    start = list(takewhile(lambda piece: isinstance(piece, str), shared_start([patterns[0] for patterns in cuts])))
    end = shared_end([patterns[-1] for patterns in cuts])
    inner = [[patterns[0][len(start) :], *patterns[1:-1], patterns[-1][: -len(end) or None]] for patterns in cuts]
    rules = Rules.learned((steps, patterns) for (steps, _), patterns in zip(walks, inner, strict=True))

    def matches(tools: Sequence[Tool]) -> bool:
        return source.ask(tools=tools) in (None, "".join(map(str, [*start, rules.render(_steps(tools)), *end])))

    if not matches(offered):
        return ToolList((), {}, [UNTRANSLATED])
    differences = [LOST_IN_OLLAMA]
    accented = {**offered[0], "function": {**offered[0]["function"], "description": "é"}}
    if not all(matches([accented, *source.probes.tools(2)]) for _ in range(CHECKED_LISTS)):
        differences.append("The prompt describes some tools otherwise than the source's does.")
    elif Slot("$name") in rules.slots():
        differences.append("A tool's parameter is described without the objects and unions that are nested in it.")
    helpers = (*rules.helpers().items(), ("tools", rules.fill(SKELETON, {}).strip()))
    slot = Slot('template "tools" $.Tools', helpers)
    return ToolList(offered, {slot: rules.render(_steps(offered)) or ""}, differences)


def _steps(tools: Sequence[Tool]) -> Iterator[Step]:
    """Yields the steps of a list of tools, with the facts that the variables of `SKELETON` hold at each."""
    last, earlier = "", _previous_parameter_facts({}, False)
    required: Spellings = {}

    def step(kind: str, own: Sequence[Spellings], more: Mapping[str, bool]) -> Step:
        facts = {f'eq $last "{name}"': last == name for name in ("", "tool", "parameter", "choice")}
        return Step(kind, facts | {**more, **earlier, "$lastRequired": bool(required)}, own, [required])

    for tool in tools:
        function, schema = tool["function"], tool["function"]["parameters"]
        as_json = {"$whole": tool, "$function": function, "$schema": schema}
        own = [json_spellings(variable, value) for variable, value in as_json.items()]
        own += [{Slot("$f.Name"): function["name"]}, {Slot("$f.Description"): function["description"]}]
        yield step("tool", own, {"$p.Properties": bool(schema["properties"])})
        last, earlier = "tool", _previous_parameter_facts({}, False)
        required = json_spellings("$lastRequired", schema["required"]) if "required" in schema else {}
        for name, field in schema["properties"].items():
            is_needed = name in schema.get("required", ())
            own = [{Slot("$name"): name}, {Slot("$field.Description"): field.get("description", "")}]
            own += [json_spellings("(json $field.Enum)", field["enum"])] if "enum" in field else []
            facts = {"$field.Description": "description" in field, "$field.Enum": "enum" in field}
            yield step("parameter", own, facts | _type_facts(field, "$type", "$items") | {"$needed": is_needed})
            last, earlier = "parameter", _previous_parameter_facts(field, is_needed)
            for choice in field.get("enum", ()):
                yield step("choice", [{Slot("$choice"): choice}], {})
                last = "choice"
    yield step("end", [], {})


def _previous_parameter_facts(field: Mapping[str, Any], is_needed: bool) -> dict[str, bool]:
    """Returns the facts about the previous parameter, whose closing text is part of the next step's pattern."""
    facts = {"$hadDescription": "description" in field, "$hadChoices": "enum" in field, "$lastNeeded": is_needed}
    return facts | _type_facts(field, "$lastType", "$lastItems")


def _type_facts(field: Mapping[str, Any], kind: str, items: str) -> dict[str, bool]:
    """Returns the facts about the types of a parameter and its items, held in the Go variables `kind` and `items`."""
    facts = {f'eq {kind} "{name}"': field.get("type") == name for name in TYPES}
    return facts | {f'eq {items} "{name}"': field.get("items") == {"type": name} for name in TYPES}
