"""Turns a chat request into a prompt, and into the rules by which its answer is constrained and parsed."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from woqtool.engines.readers import PlainReader, TemplateReader
from woqtool.server.call_readers import JsonCallReader, StrictCallReader
from woqtool.server.constraints import GAP, INDENTED, ONE_LINE, Constraint, Grammar
from woqtool.server.errors import ApiError, unsupported
from woqtool.server.json_schemas import Schema
from woqtool.server.model import ServedModel
from woqtool.server.schema import EFFORTS, AllowedTools, ChatRequest, Function, Message, Request, Tool
from woqtool.tokenization.chat_format import ChatFormat, ChatPrompt, Conversation

# A request may not set these: the template variables that woq sets, and transformers' own keywords.
RESERVED = re.compile(
    r"messages|conversation|tools|documents|add_generation_prompt|continue_final_message|"
    r"chat_template|tokenize|tokenizer|goes_on|null_content|strftime_now|raise_exception|\w+_token"
)

Rules = tuple[Constraint | None, Callable[[], PlainReader]]  # the whole answer's constraint, and a factory of readers


def conversation_of(chat: ChatFormat, request: ChatRequest) -> Conversation:
    tools = _shown_tools(chat, request)
    if request.continue_final_message and tools:
        raise unsupported("continue_final_message", "An answer that is continued calls no tool. Leave out tools.")
    messages = [_for_template(chat, message, place) for place, message in enumerate(request.messages)]
    variables = _template_variables(chat, request) | {"tools": tools or None}
    return Conversation(messages, variables, request.continue_final_message)


def answer_rules(model: ServedModel, request: ChatRequest, conversation: Conversation, prompt: ChatPrompt) -> Rules:
    functions, replies = _callable_functions(request), model.chat.replies
    if functions and _is_constrained(request):
        return _json_call_rules(model, request, functions)
    if _is_constrained(request):
        begun = conversation.messages[-1]["content"] if conversation.goes_on else ""
        begun = begun if prompt.text.endswith(begun) else begun.strip()  # The template may have trimmed it.
        return format_constraint(model, request, begun), PlainReader
    if conversation.goes_on or not (template := replies.for_request(bool(functions))):
        return None, PlainReader
    new_reader = partial(TemplateReader, template, tools=conversation.variables["tools"] or [])
    if (field := replies.call_field) and any(function.strict for function in functions):
        constraints = _strict_constraints(model, request, functions)
        return None, partial(StrictCallReader, new_reader, prompt.text, field, constraints)
    return None, partial(new_reader, prompt.text)


def format_constraint(model: ServedModel, request: Request, begun: str = "") -> Constraint | None:
    """Returns the constraint for `response_format`, on the rest of an answer that the client may have `begun`."""
    if request.response_format.type == "text":
        return None
    grammar = Grammar(model.vocabulary, "response_format")
    answer = _answer_schema(grammar, request)
    for layout in (ONE_LINE, INDENTED):
        if resumed := grammar.constraint(f"start: {grammar.json(answer, layout)}").after(begun.lstrip()):
            return resumed
    raise ApiError("No JSON that fits the schema starts like the last message. Change either one.", "messages")


def _answer_schema(grammar: Grammar, request: Request) -> Schema:
    given = request.response_format.json_schema
    return grammar.value(given.schema_, given.strict) if given else {"type": "object"}


def _json_call_rules(model: ServedModel, request: ChatRequest, functions: list[Function]) -> Rules:
    """Constrains the answer to a call, bare or after the model's marker. `auto` also allows `response_format`."""
    grammar, chat = Grammar(model.vocabulary, "tools"), model.chat
    call, token = grammar.call(functions), chat.replies.call_opening(chat.marks.texts)
    may_be_bare = _must_call(request) or token is None or chat.replies.writes_bare_calls
    bare = [call] * may_be_bare + ([] if _must_call(request) else [_answer_schema(grammar, request)])
    lark, opening = f"bare: {grammar.json({'anyOf': bare})}\nstart: bare", ""
    if token is not None:
        lark += f" | <[{token}]> {GAP} opened\nopened: {grammar.json(_as_model_lists(chat, request, call))}"
        opening = chat.marks.texts[token]
    names = [function.name for function in functions if may_be_bare]
    return grammar.constraint(lark, None if _must_call(request) else token), partial(JsonCallReader, opening, names)


def _strict_constraints(
    model: ServedModel, request: ChatRequest, functions: list[Function]
) -> dict[str | None, Constraint]:

    def constraint(schema_of: Callable[[Grammar], Schema]) -> Constraint:
        grammar = Grammar(model.vocabulary, "tools")
        return grammar.constraint(f"start: {GAP} value\nvalue: {grammar.json(schema_of(grammar))}")

    field = model.chat.replies.call_field or {}
    if "(?P<name>" in field.get("open_pattern", ""):
        return {one.name: constraint(partial(Grammar.arguments, function=one)) for one in functions if one.strict}
    key = "parameters" if model.chat.replies.writes_bare_calls else "arguments"
    return {None: constraint(lambda grammar: _as_model_lists(model.chat, request, grammar.call(functions, key)))}


def _as_model_lists(chat: ChatFormat, request: ChatRequest, call: Schema) -> Schema:
    """Returns the schema of an array of calls if the model writes its calls so, or else that of one call."""
    is_single = not request.parallel_tool_calls or isinstance(request.tool_choice, Tool)
    listed = {"type": "array", "items": call, "minItems": 1} | ({"maxItems": 1} if is_single else {})
    return listed if chat.replies.lists_calls else call


def _must_call(request: ChatRequest) -> bool:
    choice = request.tool_choice
    return (choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice) not in ("none", "auto")


def _is_constrained(request: ChatRequest) -> bool:
    """Whether a schema constrains the answer from its first token."""
    return _must_call(request) or request.response_format.type != "text"


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if not isinstance(choice, str):
        named = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
        functions = [function for function in functions if any(function.name == x.function.name for x in named)]
    if not functions and _must_call(request):
        raise ApiError("tool_choice asks for a tool that is not among tools.", "tool_choice")
    return [] if choice == "none" else functions


def _shown_tools(chat: ChatFormat, request: ChatRequest) -> list[dict[str, Any]]:
    if not (functions := _callable_functions(request)):
        return []
    if not chat.replies.shows_tools:
        raise unsupported("tools", "This model's chat template has no place for tools. Use response_format.")
    if not chat.replies.call_field and not _is_constrained(request):
        raise unsupported("tool_choice", "woq can't tell how this model writes a call. Set tool_choice to required.")
    shown = [tool.function for tool in request.tools] if _must_call(request) else functions
    return [{"type": "function", "function": function.model_dump(exclude={"strict"})} for function in shown]


def _template_variables(chat: ChatFormat, request: ChatRequest) -> dict[str, Any]:
    """Returns the chat template's variables. One that the template never reads has no effect, and is left out."""
    if reserved := next(filter(RESERVED.fullmatch, request.chat_template_kwargs), None):
        raise unsupported("chat_template_kwargs", f"The variable {reserved[:60]} is woq's to set. Leave it out.")
    given = {name: value for name, value in request.chat_template_kwargs.items() if chat.has_variable(name)}
    effort, variables = request.reasoning_effort or request.reasoning.effort, dict[str, Any]()
    if effort:
        variables |= chat.thinking_switch(effort != "none")
        if chat.has_variable("reasoning_effort"):
            variables["reasoning_effort"] = _nearest_effort(chat.source, effort)
    if _is_constrained(request):
        if any(given.get(switch) for switch in chat.thinking_switch(False)):
            raise unsupported("chat_template_kwargs", "A schema holds from the first token, so there is no thinking.")
        variables |= chat.thinking_switch(False)
    return variables | given


def _nearest_effort(source: str, effort: str) -> str:
    """Returns the nearest effort that the template takes: low, high, or any level that its source names."""
    known = [level for level in EFFORTS if level in ("low", "high") or re.search(f"['\"]{level}['\"]", source)]
    return min(reversed(known), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))


def _for_template(chat: ChatFormat, message: Message, place: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise ApiError("A message has no content.", f"messages.{place}.content")
    written = message.model_dump(exclude_none=True, include={"role", "name", "tool_call_id", "reasoning_content"})
    written["content"] = "".join(part.text for part in message.content or []) or message.refusal
    if message.role == "developer" and "developer" not in chat.source:
        written["role"] = "system"
    for call in message.tool_calls:
        try:
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
        except (ValueError, RecursionError) as error:
            raise ApiError("A tool call's arguments are not JSON.", f"messages.{place}.tool_calls") from error
        written.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return written
