"""Tells Ollama how to find the thinking and the tool calls in a model's reply."""

import re
from collections.abc import Sequence

from woqtool.formats.ollama.probes import Chat, Tool
from woqtool.formats.ollama.source import SourceTemplate
from woqtool.formats.ollama.turns import NO_THINKING
from woqtool.tokenization.samples import tool_call, tool_exchange

THINKING_TAG = re.compile(r"<(\w*:?think\w*)>|\[(THINK)\]")
CALL_TAG = re.compile(r"[<\[][\w|:▁\uff5c]*(?:call|action)[\w|:▁\uff5c]*[>\]]", re.IGNORECASE)
THINKS_IF_ASKED = (
    "The source thinks only when it is asked to. Ollama takes a request that doesn't say for one that asks, so "
    "the Modelfile keeps thinking off, and a request for it is refused."
)
NO_PARSER = "There is no parser for this model's tool calls, so they come back as text."


def reply_parsing(source: SourceTemplate, tools: Sequence[Tool], notes: list[str]) -> tuple[str, str | None]:
    """Returns a dead branch of Go, in whose source Ollama finds the tags of thinking and of calls, and the name of
    Ollama's parser if a call isn't a name and a JSON object. What Ollama will do differently is added to `notes`."""
    hints = []
    parser = tags = None
    prompt = source.ask() or ""
    if source.render(source.question, enable_thinking=True, thinking=True) != prompt:
        notes.append(THINKS_IF_ASKED)
    elif tags := _thinking_tags(source, prompt):
        hints.append("{{ if .Thinking }}" + "{{ .Thinking }}".join(tags) + "{{ end }}")
    if tools:
        call = _written_call(source, tools)
        # A template that doesn't print earlier calls, as Granite 3.3's, names the tag in its instructions.
        if tag := CALL_TAG.search(call.partition("NAME")[0] if call else source.ask(tools=tools) or ""):
            hints.append("{{ if .ToolCalls }}" + tag[0] + "{{ end }}")
        if call and not re.search(r'\{\s*"KEY":', call):
            parser = _parser(call, bool(tags), prompt.rstrip().endswith("<think>"))
            notes += [] if parser else [NO_PARSER]
    dead_branch = "{{- if false }}{{ range .Messages }}" + "".join(hints) + "{{ end }}{{ end }}\n"
    return dead_branch if hints else "", parser


def _thinking_tags(source: SourceTemplate, prompt: str) -> tuple[str, str] | None:
    """Returns the tags around thinking, but only for a model that evidently thinks: its prompt has the tag, or its
    thinking can be switched off. Given tags, Ollama applies a JSON schema only after the thinking has ended."""
    for found in THINKING_TAG.finditer(source.text if NO_THINKING in source.modes else prompt):
        if (closing := f"</{found[1]}>" if found[1] else f"[/{found[2]}]") in source.text:
            return found[0], closing
    return None


def _written_call(source: SourceTemplate, tools: Sequence[Tool]) -> str:
    """Returns what the model writes to call NAME with the argument KEY, or nothing if the template doesn't show it."""
    call_id, result = source.probes.word(), source.probes.word()
    exchange = tool_exchange([tool_call(call_id, "NAME", {"KEY": "a"})], {"content": result, "name": "NAME"})
    (question,) = source.question.messages
    prompt = source.render(Chat([question, *exchange], tools)) or ""
    written = prompt.rpartition(question["content"].strip())[2].partition(result)[0]
    return written if "KEY" in written else ""


def _parser(call: str, thinks: bool, starts_thinking: bool) -> str | None:
    """Returns the name of Ollama's parser for a call of this form, if there is one. Some parsers take the start of
    every reply for thinking, which is right only if the prompt has opened the thinking."""
    if "<tool_call>\n<function=NAME>\n<parameter=KEY>" in call:
        return "qwen3.5" if starts_thinking else "qwen3-coder"
    if "<|tool_call_start|>[NAME(KEY=" in call:
        return "lfm2-thinking" if thinks else "lfm2"
    return "glm-4.7" if "<arg_key>KEY</arg_key>" in call and starts_thinking else None
