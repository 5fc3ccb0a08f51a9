"""Turns a request into a task for each prompt. Whatever can't be done as it was asked is refused here."""

import secrets

from woqtool.engines.kv_cache import Sharing
from woqtool.server.chat_task import answer_rules, conversation_of, format_constraint
from woqtool.server.choice import Task
from woqtool.server.constraints import Constraint
from woqtool.server.errors import ApiError
from woqtool.server.model import ServedModel
from woqtool.server.schema import ChatRequest, CompletionRequest, Request
from woqtool.server.settings import MAX_LOGPROBS
from woqtool.tokenization.interface import TooLong, prompt_tokens
from woqtool.tokenization.text_stream import decode

COMPLETION_TOKENS = 16  # OpenAI's default


def make_tasks(model: ServedModel, request: Request, most_choices: int) -> list[Task]:
    if request.model is not None:
        model.require_name(request.model)
    if (request.response_format.type == "json_schema") != (request.response_format.json_schema is not None):
        raise ApiError("The type json_schema and the key json_schema go together.", "response_format")
    _require_known(model, list(map(int, request.logit_bias)), "logit_bias")
    choices = request.n * (len(request.prompt) if isinstance(request, CompletionRequest) else 1)
    if choices > most_choices:
        raise ApiError(f"This asks for {choices} choices, and the server's batch and queue hold {most_choices}.", "n")
    if isinstance(request, CompletionRequest):
        constraint = format_constraint(model, request)
        tasks = [_completion_task(model, request, prompt, constraint) for prompt in request.prompt]
    else:
        assert isinstance(request, ChatRequest)
        tasks = [_chat_task(model, request)]
    if tasks[0].constraint and request.ignore_eos:
        raise ApiError("ignore_eos doesn't go with a schema, which decides where the answer ends.", "ignore_eos")
    if (top_count := tasks[0].top_count) is not None:
        scored = sum(task.max_tokens + (0 if task.echo is None else len(task.prompt)) for task in tasks)
        if request.n * scored * (top_count + 1) > MAX_LOGPROBS:
            raise ApiError(f"A reply holds at most {MAX_LOGPROBS:,} log-probabilities. Ask for fewer.", "logprobs")
    return tasks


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


def _sharing(request: Request, ends: list[int], opens_answer: bool = False) -> Sharing:
    """Returns what the request may share in the prefix cache. A `cache_salt` is a secret, so requests with the same one
    may share any prefix. A `prompt_cache_key` is often the same for all of an application's users, so it only keeps
    requests apart."""
    scope = (request.prompt_cache_key, request.cache_salt) if request.cache_prompt else secrets.token_bytes()
    return Sharing(scope, None if request.cache_salt else tuple(ends), opens_answer)


def _completion_task(
    model: ServedModel, request: CompletionRequest, prompt: str | list[int], constraint: Constraint | None
) -> Task:
    tokenizer = model.engine.tokenizer
    if isinstance(prompt, str):
        tokens = prompt_tokens(tokenizer, prompt, request.add_special_tokens, model.context)
    elif not (tokens := prompt):
        raise ApiError("A prompt has no tokens.", "prompt")
    _require_known(model, tokens, "prompt")
    if request.echo and request.logprobs is not None and not model.scores_prompts:
        raise ApiError("llama.cpp runs this model, and can't score a prompt here. Leave out echo or logprobs.", "echo")
    usual = min(COMPLETION_TOKENS, max(model.context - len(tokens), 1))
    max_tokens = _room(model, tokens, usual if request.max_tokens is None else request.max_tokens)
    echo = None if not request.echo else prompt if isinstance(prompt, str) else decode(tokenizer, tokens)
    return Task(request, tokens, _sharing(request, [len(tokens)]), max_tokens, request.logprobs, echo, constraint)


def _chat_task(model: ServedModel, request: ChatRequest) -> Task:
    if not model.chat.source:
        raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs.", "top_logprobs")
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
    conversation = conversation_of(model.chat, request)
    prompt = model.chat.prompt(conversation, model.context)
    _require_known(model, prompt.tokens, "messages")
    max_tokens = _room(model, prompt.tokens, request.max_tokens or request.max_completion_tokens)
    ends = model.chat.message_ends(conversation, prompt) if model.backend.keeps_prefixes else []
    last = conversation.messages[-1]
    opens_answer = last["role"] != "assistant" and bool(last["content"].strip()) and not conversation.goes_on
    sharing = _sharing(request, [*ends, len(prompt.tokens)], opens_answer)
    top_count = request.top_logprobs if request.logprobs else None
    constraint, new_reader = answer_rules(model, request, conversation, prompt)
    one_call = not request.parallel_tool_calls
    return Task(request, prompt.tokens, sharing, max_tokens, top_count, None, constraint, new_reader, one_call)
