"""From a request to what the model is to do. Whatever can't be done as it was asked is refused here."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

from woqtool.engine.prompts import TooLong, chat_prompt, prompt_tokens
from woqtool.server.choice import Task
from woqtool.server.errors import ApiError, unsupported
from woqtool.server.model import ServedModel
from woqtool.server.readers import ForcedCallReader, TemplateReader
from woqtool.server.schema import ChatRequest, CompletionRequest, Function, Message, Request, Tool
from woqtool.server.settings import MAX_LOGPROBS
from woqtool.server.vocabulary import Constraint

COMPLETION_TOKENS = 16  # OpenAI's default
# The template's variables that are woq's to set, and transformers' own keywords.
RESERVED = re.compile(
    r"messages|conversation|tools|documents|add_generation_prompt|continue_final_message|"
    r"chat_template|tokenize|tokenizer|goes_on|strftime_now|raise_exception|\w+_token"
)


def make_tasks(model: ServedModel, request: Request, most_choices: int) -> list[Task]:
    if request.model is not None:
        model.require_name(request.model)
    if request.stream_options.model_fields_set and not request.stream:
        raise ApiError("stream_options needs stream.", "stream_options")
    _require_known(model, list(map(int, request.logit_bias)), "logit_bias")
    if isinstance(request, CompletionRequest):
        _require_few(len(request.prompt) * request.n, most_choices)
        constraint = _format_constraint(model, request)
        tasks = [_completion_task(model, request, prompt, constraint) for prompt in request.prompt]
    else:
        assert isinstance(request, ChatRequest)
        _require_few(request.n, most_choices)
        tasks = [_chat_task(model, request)]
    if tasks[0].constraint and request.ignore_eos:
        raise ApiError("ignore_eos doesn't go with a schema, which decides where the answer ends.", "ignore_eos")
    if (top_count := tasks[0].top_count) is not None:
        scored = sum(task.max_tokens + (0 if task.echo is None else len(task.prompt)) for task in tasks)
        if request.n * scored * (top_count + 1) > MAX_LOGPROBS:
            raise ApiError(f"A reply holds at most {MAX_LOGPROBS:,} log-probabilities. Ask for fewer.", "logprobs")
    return tasks


def _require_few(choices: int, most: int) -> None:
    if choices > most:
        raise ApiError(f"This asks for {choices} choices, and the server's batch and queue hold {most}.", "n")


def _require_known(model: ServedModel, tokens: list[int], param: str) -> None:
    if tokens and max(tokens) >= model.engine.vocabulary:
        raise ApiError(f"{param} has token {max(tokens)}, and the model has {model.engine.vocabulary}.", param)


def _room(model: ServedModel, prompt: list[int], wanted: int | None) -> int:
    room = model.context - len(prompt)
    if (1 if wanted is None else wanted) > room:
        raise TooLong(
            f"The prompt has {len(prompt)} tokens and the answer may have {1 if wanted is None else wanted}, but the "
            f"context holds {model.context}. Shorten the prompt, or lower max_tokens."
        )
    return room if wanted is None else wanted


def _format_constraint(model: ServedModel, request: Request) -> Constraint | None:
    form = request.response_format
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise ApiError("The type json_schema and the key json_schema go together.", "response_format")
    if form.type == "text":
        return None
    schema = form.json_schema.schema_ if form.json_schema else {"type": "object"}
    return model.vocabulary.constraint(schema, "response_format")


def _completion_task(
    model: ServedModel, request: CompletionRequest, prompt: str | list[int], constraint: Constraint | None
) -> Task:
    tokenizer = model.engine.tokenizer
    if isinstance(prompt, str):
        tokens = prompt_tokens(tokenizer, prompt, request.add_special_tokens, model.context)
    elif not (tokens := prompt):
        raise ApiError("A prompt has no tokens.", "prompt")
    _require_known(model, tokens, "prompt")
    usual = min(COMPLETION_TOKENS, max(model.context - len(tokens), 1))
    max_tokens = _room(model, tokens, usual if request.max_tokens is None else request.max_tokens)
    echo = None if not request.echo else prompt if isinstance(prompt, str) else tokenizer.decode(tokens)
    return Task(tokens, max_tokens, request.logprobs, echo, constraint)


def _chat_task(model: ServedModel, request: ChatRequest) -> Task:
    if not model.template:
        raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs.", "top_logprobs")
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
    constraint, forced = _format_constraint(model, request), _forced_functions(request)
    tools = _shown_tools(model, request, bool(forced))
    if constraint and tools:
        raise unsupported("response_format", "A schema leaves no way to call a tool. Set tool_choice to none.")
    if request.continue_final_message and tools:
        raise unsupported("continue_final_message", "An answer that is continued calls no tool. Leave out tools.")
    if forced:
        constraint = model.vocabulary.constraint(_call_schema(forced), "tools")

    variables = _template_variables(model, request, is_constrained=constraint is not None)
    messages = [_for_template(model, message, place) for place, message in enumerate(request.messages)]
    tokenizer = model.engine.tokenizer
    text = chat_prompt(tokenizer, messages, request.continue_final_message, tools=tools or None, **variables)
    tokens = prompt_tokens(tokenizer, text, False, model.context)
    _require_known(model, tokens, "messages")
    max_tokens = _room(model, tokens, request.max_tokens or request.max_completion_tokens)
    top_count = request.top_logprobs if request.logprobs else None
    task = Task(tokens, max_tokens, top_count, None, constraint, one_call=not request.parallel_tool_calls)
    if forced:
        return replace(task, new_reader=ForcedCallReader)
    is_plain = constraint or request.continue_final_message
    template = None if is_plain else model.reply_format.for_request(bool(tools))
    return replace(task, new_reader=partial(TemplateReader, template, text, tools)) if template else task


def _forced_functions(request: ChatRequest) -> list[Function]:
    """Those of which the answer must call one."""
    choice = request.tool_choice
    if choice in ("none", "auto"):
        return []
    named = choice.function.name if isinstance(choice, Tool) else None
    functions = [tool.function for tool in request.tools if named in (None, tool.function.name)]
    if not functions:
        raise ApiError("tool_choice asks for a tool that is not among tools.", "tool_choice")
    return functions


def _shown_tools(model: ServedModel, request: ChatRequest, is_forced: bool) -> list[dict[str, Any]]:
    if not request.tools or request.tool_choice == "none":
        return []
    if not model.reply_format.shows_tools:
        raise unsupported("tools", "This model's chat template has no place for tools. Use response_format.")
    if not is_forced and not model.reply_format.reads_calls:
        raise unsupported("tool_choice", "woq can't tell how this model writes a call. Set tool_choice to required.")
    if not is_forced and any(tool.function.strict for tool in request.tools):
        raise unsupported("tools", "strict holds only where tool_choice is required, or names a tool.")
    return [tool.model_dump(exclude={"function": {"strict"}}) for tool in request.tools]


def _call_schema(functions: list[Function]) -> dict[str, Any]:
    def relocated(schema: Any, home: str) -> Any:
        """Its references are to its own root."""
        if isinstance(schema, list):
            return [relocated(item, home) for item in schema]
        if not isinstance(schema, dict):
            return schema
        reference = schema.get("$ref")
        own = {"$ref": home + reference[1:]} if isinstance(reference, str) and reference.startswith("#") else {}
        return {key: relocated(value, home) for key, value in schema.items()} | own

    def call(place: int, function: Function) -> dict[str, Any]:
        arguments = {"type": "object", "additionalProperties": False} | function.parameters
        properties = {"name": {"const": function.name}}
        properties["arguments"] = relocated(arguments, f"#/anyOf/{place}/properties/arguments")
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    return {"anyOf": [call(place, function) for place, function in enumerate(functions)]}


def _template_variables(model: ServedModel, request: ChatRequest, is_constrained: bool) -> dict[str, Any]:
    def has(name: str) -> bool:
        return name.isidentifier() and re.search(rf"\b{name}\b", model.template) is not None

    variables: dict[str, Any] = dict(request.chat_template_kwargs)
    if request.reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif request.reasoning_effort:
        variables["reasoning_effort"] = request.reasoning_effort
    never_thinks = model.reply_format.for_request(has_tools=False) is None
    for name, value in variables.items():
        if (name, value) == ("enable_thinking", False) and never_thinks:
            continue
        if RESERVED.fullmatch(name) or not has(name):
            param = "chat_template_kwargs" if name in request.chat_template_kwargs else "reasoning_effort"
            raise unsupported(param, f"This model's chat template has no {name[:60]} to set.")
    if is_constrained and variables.setdefault("enable_thinking", False):
        raise unsupported("chat_template_kwargs", "A schema holds from the first token, so there is no thinking.")
    return variables


def _for_template(model: ServedModel, message: Message, place: int) -> dict[str, Any]:
    if message.content is None and not (message.tool_calls or message.reasoning_content):
        raise ApiError("A message has no content.", f"messages.{place}.content")
    written = message.model_dump(exclude_none=True, exclude={"tool_calls", "annotations"})
    if message.role == "developer" and "developer" not in model.template:
        written["role"] = "system"
    for call in message.tool_calls:
        try:
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
        except (ValueError, RecursionError) as error:
            raise ApiError("A tool call's arguments are not JSON.", f"messages.{place}.tool_calls") from error
        written.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return written
