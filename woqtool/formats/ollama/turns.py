"""A conversation as steps, walked in the same way in Python and in the Go template."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from woqtool.formats.ollama.go import Slot, Spellings, filled, json_spellings, quoted, text_spellings
from woqtool.formats.ollama.probes import Chat, Habits
from woqtool.formats.ollama.rules import Rules, Step

ROLES = ("user", "assistant", "tool", "system")
VALUE_KINDS = ("text", "number", "true", "false", "structure")
NO_THINKING = "and $.IsThinkSet (not $.Think)"
# For each value of a request's `think`: the Go condition that tests for it, and the chat template's variables for it.
MODES: dict[str, dict[str, Any]] = {
    NO_THINKING: {"enable_thinking": False, "thinking": False},
    'eq $.ThinkLevel "low"': {"reasoning_effort": "low"},
    'eq $.ThinkLevel "high"': {"reasoning_effort": "high"},
}

START = """{{- $turns := $.Messages }}{{ $system := "" }}{{ $hasSystem := eq (index $turns 0).Role "system" }}
{{- if $hasSystem }}{{ $system = (index $turns 0).Content }}{{ $turns = slice $turns 1 }}{{ end }}
"""
# A switch, such as /no_think, is looked for at each byte of the system prompt, and is removed from that prompt.
SWITCH = """{{- $switch@N := false }}
{{- with $given := $system }}{{ $system = "" }}{{ $skip := "" }}
  {{- range $i := len $given }}
    {{- $rest := slice $given $i }}
    {{- if and (not $skip) (ge (len $rest) (len @TEXT)) (eq (slice $rest 0 (len @TEXT)) @TEXT) }}
      {{- $switch@N = true }}{{ $skip = @TEXT }}
    {{- end }}
    {{- if $skip }}{{ $skip = slice $skip 1 }}{{ else }}{{ $system = print $system (slice $rest 0 1) }}{{ end }}
  {{- end }}
{{- end }}
"""
# An earlier answer may still hold its thinking, between tags. This Go separates the thinking from the answer.
INLINE = """{{- range $j := len $m.Content }}
      {{- $rest := slice $m.Content $j }}
      {{- if and (not $thinking) (ge (len $rest) (len @CLOSING)) (eq (slice $rest 0 (len @CLOSING)) @CLOSING) }}
        {{- $inline = true }}{{ $thinking = slice $m.Content 0 $j }}{{ $content = slice $rest (len @CLOSING) }}
        {{- $tagged = and (ge $j (len @OPENING)) (eq (slice $thinking 0 (len @OPENING)) @OPENING) }}
        {{- if $tagged }}{{ $thinking = or (slice $thinking (len @OPENING)) "\\n" }}{{ end }}
      {{- end }}
    {{- end }}"""
# The Go that walks the messages. `Rules.fill` replaces each line `@kind` with the rules for that kind of step.
SKELETON = """{{- $lastUser := -1 }}{{ $lastAssistant := -1 }}{{ $lastAnswer := -1 }}
{{- range $i, $m := $turns }}
  {{- if eq $m.Role "user" }}{{ $lastUser = $i }}
  {{- else if eq $m.Role "assistant" }}{{ $lastAssistant = $i }}{{ if not $m.ToolCalls }}{{ $lastAnswer = $i }}{{ end }}
  {{- end }}
{{- end }}
{{- $last := "" }}{{ $previous := "" }}{{ $secondLast := "" }}
{{- $hadText := false }}{{ $hadThinking := false }}{{ $calls := "" }}
{{- $results := "" }}{{ $call := "" }}{{ $firstCall := "" }}
{{- $id := "" }}{{ $lastId := "" }}{{ $lastKey := "" }}
{{- range $i, $m := $turns }}
  {{- $isLast := eq (len (slice $turns $i)) 1 }}
  {{- $content := $m.Content }}{{ $thinking := $m.Thinking }}{{ $inline := false }}{{ $tagged := false }}
  {{- if eq $m.Role "assistant" }}
    @inline
    {{- if $thinking }}
      @thinking
      {{- $last = "thinking" }}
    {{- end }}
    {{- if or $content (not $m.ToolCalls) }}
      @assistant
      {{- $last = "assistant" }}
    {{- end }}
    {{- range $n, $c := $m.ToolCalls }}
      @further
      {{- $id = $c.ID }}
      @call
      {{- $last = "call" }}{{ $call = $c.Function.Name }}{{ $lastId = $id }}
      {{- if not $n }}{{ $firstCall = $call }}{{ end }}
      {{- range $key, $value := $c.Function.Arguments }}
        {{- $kind := "structure" }}{{ $type := printf "%T" $value }}
        {{- if eq $type "string" }}{{ $kind = "text" }}{{ else if eq $type "float64" }}{{ $kind = "number" }}
        {{- else if eq $type "bool" }}{{ $kind = print $value }}{{ end }}
        @argument
        {{- $last = $kind }}{{ $lastKey = $key }}
      {{- end }}
    {{- end }}
    {{- $calls = $m.ToolCalls }}{{ $results = "" }}
  {{- else if eq $m.Role "tool" }}
    {{- $name := $m.ToolName }}{{ $id = $m.ToolCallID }}
    {{- if lt (len $results) (len $calls) }}
      {{- with index $calls (len $results) }}{{ $name = or $name .Function.Name }}{{ $id = or $id .ID }}{{ end }}
    {{- end }}
    @tool
    {{- $last = "tool" }}{{ $results = print $results "." }}{{ $lastId = $id }}
  {{- else if eq $m.Role "system" }}
    @system
    {{- $last = "system" }}
  {{- else }}
    @user
    {{- $last = "user" }}
  {{- end }}
  {{- $secondLast = $previous }}{{ $previous = $m.Role }}{{ $hadText = $content }}{{ $hadThinking = $thinking }}
{{- end }}
@end
"""


def go_template(rules: Rules, habits: Habits, takes_system: bool) -> str:
    """Returns the whole Go template, which refuses the same kinds of message as the source's template."""
    parts = [START, *(filled(SWITCH, n=str(number), text=quoted(text)) for number, text in enumerate(habits.switches))]
    if not takes_system:
        parts.append("{{- if $hasSystem }}" + _refusal("system message") + "{{ end }}\n")
    without_rules = {kind: _refusal(f"{kind} message here") for kind in ("system", "tool", "assistant")}
    if habits.first_call_only:
        without_rules["further"] = "{{- if $n }}{{ break }}{{ end }}"
    if tags := habits.inline_tags:
        without_rules["inline"] = filled(INLINE, opening=quoted(tags[0]), closing=quoted(tags[1]))
    parts.append(rules.fill(SKELETON, without_rules))
    parts += [f"{{{{- define {quoted(name)} }}}}\n{body}\n{{{{- end }}}}\n" for name, body in rules.helpers().items()]
    return "".join(parts)


def _refusal(what: str) -> str:
    """Returns Go that fails. The only way is to call a template that doesn't exist, whose name Ollama reports."""
    return f"{{{{- template {quoted(f'This model takes no {what}')} . }}}}"


class Walk:
    """Yields the steps of one chat, and tracks the state that `SKELETON` keeps in its variables."""

    def __init__(self, chat: Chat, habits: Habits, shared: Sequence[Spellings]) -> None:
        """`shared` are the list of tools and the date, which any step may print."""
        has_system = chat.messages[0]["role"] == "system"
        system = chat.messages[0]["content"] if has_system else ""
        switches = {}
        for number, text in enumerate(habits.switches):
            switches[f"$switch{number}"] = text in system
            system = system.replace(text, "")
        self._habits = habits
        self._turns = chat.messages[1:] if has_system else chat.messages
        self._shared_values = [text_spellings("$system", system) if system else {}, *shared]
        self._settings = {"$.Tools": bool(chat.tools), "$hasSystem": has_system, "$system": bool(system)}
        self._settings |= {mode: mode == chat.mode for mode in MODES} | switches
        self._last = self._second_last = ""  # the last step's kind, and the role of the message before `_previous`
        self._previous: Mapping[str, Any] = {}  # the previous message
        self._earlier: dict[str, str] = {}  # by Go variable, the names and ids that came before

    def steps(self) -> Iterator[Step]:
        for index, message in enumerate(self._turns):
            message, inline = self._split_thinking(message)
            yield from self._message_steps(message, _position_facts(index, self._turns) | inline)
            self._second_last, self._previous = self._previous.get("role", ""), message
        yield self._step("end", [], {})

    def _split_thinking(self, message: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, bool]]:
        """Separates an answer's inline thinking from its content, as `INLINE` does. Also returns the facts about it."""
        tags = self._habits.inline_tags
        if not tags or tags[1] not in message["content"]:
            return message, {"$inline": False, "$tagged": False}
        thinking, _, content = message["content"].partition(tags[1])
        parts = {"thinking": thinking.removeprefix(tags[0]), "content": content}
        return {**message, **parts}, {"$inline": True, "$tagged": thinking.startswith(tags[0])}

    def _message_steps(self, message: Mapping[str, Any], facts: dict[str, bool]) -> Iterator[Step]:
        role, calls = message["role"], message.get("tool_calls", [])
        content = [text_spellings("$content", message["content"])]
        if role == "tool":
            named = [{Slot("$name"): message["name"]}, {Slot("$id"): message["tool_call_id"]}]
            yield self._step(role, content, facts, named)
            self._earlier["$lastId"] = message["tool_call_id"]
        elif role != "assistant":
            yield self._step(role, content, facts)
        else:
            facts |= {"$thinking": "thinking" in message, "$m.ToolCalls": bool(calls)}
            facts |= {"$content": bool(message["content"])}
            if "thinking" in message:
                yield self._step("thinking", [text_spellings("$thinking", message["thinking"])], facts)
            if message["content"] or not calls:
                yield self._step(role, content, facts)
            for number, call in enumerate(calls[:1] if self._habits.first_call_only else calls):
                yield from self._call_steps(call, facts | {"eq $n 0": not number})

    def _call_steps(self, call: Mapping[str, Any], facts: dict[str, bool]) -> Iterator[Step]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        own = [{Slot("$c.Function.Name"): name}]
        own += [json_spellings("$c.Function.Arguments.String", arguments)] if arguments else []
        yield self._step("call", own, facts | {"$c.Function.Arguments": bool(arguments)}, [{Slot("$id"): call["id"]}])
        self._earlier |= {"$call": name, "$lastId": call["id"]}
        self._earlier |= {"$firstCall": name} if facts["eq $n 0"] else {}
        for key, value in arguments.items():
            kind, spellings = _argument(value)
            kinds = {f'eq $kind "{other}"': other == kind for other in VALUE_KINDS}
            yield self._step("argument", [{Slot("$key"): key}, spellings], kinds | facts)
            self._last, self._earlier["$lastKey"] = kind, key

    def _step(
        self, kind: str, own: Sequence[Spellings], more: Mapping[str, bool], near: Sequence[Spellings] = ()
    ) -> Step:
        last, previous = self._last, self._previous
        facts = {f'eq $last "{name}"': last == name for name in ("", *ROLES, "thinking", "call", *VALUE_KINDS)}
        facts |= {f'eq $previous "{role}"': previous.get("role", "") == role for role in ("", *ROLES)}
        facts |= {**self._settings, **more}
        facts |= {"$hadText": bool(previous.get("content")), "$hadThinking": "thinking" in previous}
        facts |= {f'eq $secondLast "{role}"': self._second_last == role for role in ("", *ROLES)}
        earlier = [{Slot(variable): text} for variable, text in self._earlier.items()]
        self._last = kind
        return Step(kind, facts, own, [*near, *earlier, *self._shared_values])


def _position_facts(index: int, turns: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
    last = {turn["role"]: number for number, turn in enumerate(turns)}
    last_without_calls = {turn["role"]: number for number, turn in enumerate(turns) if "tool_calls" not in turn}
    return {
        "$isLast": index == len(turns) - 1,
        "eq $i $lastUser": index == last.get("user", -1),
        "gt $i $lastUser": index > last.get("user", -1),
        "eq $i $lastAssistant": index == last.get("assistant", -1),
        "gt $i $lastAnswer": index > last_without_calls.get("assistant", -1),
    }


def _argument(value: Any) -> tuple[str, Spellings]:
    """Returns a value's kind and spellings. A boolean can't be a marker, so it joins the next step's pattern."""
    if isinstance(value, bool):
        return str(value).lower(), {}
    if isinstance(value, str):
        return "text", text_spellings("$value", value)
    if isinstance(value, int):
        return "number", {Slot("json $value"): str(value)}
    return "structure", json_spellings("(json $value)", value)
