"""Turns a server's own answers into passages, for a server that gives log-probabilities only for what it writes."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np

from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.engines.interface import Engine
from woqtool.engines.remote.chat import Answer, Chat, ChatServer
from woqtool.engines.remote.engine import RemoteEngine
from woqtool.engines.remote.transcript import Spellings, Transcriber, Transcript
from woqtool.evaluation.divergence import Passage
from woqtool.evaluation.scores import Record
from woqtool.evaluation.turns import render
from woqtool.tokenization.interface import Tokenizer

SWITCH = "enable_thinking"
SPARE_TOKENS = 4  # A server may keep a few positions of its context free.


def runtime_facts(server: ChatServer) -> dict[str, Any]:
    facts = server.description.runtime(server.client, server.fingerprint)
    return {"on_policy": True, "top_logprobs": server.top_count, "engine_version": facts["engine_version"]}


def usable_context(engine: RemoteEngine, asked: int | None, default: int) -> int:
    """Returns the tokens that a chat and its answer may take: those `asked` for, or else what the server holds."""
    stated = engine.server.description.context
    if asked and stated and asked > stated:
        raise InputError(f"--context is {asked}, and {engine.label} takes at most {stated} tokens. Lower it.")
    return (asked or min(filter(None, (default, stated, engine.max_context)))) - SPARE_TOKENS


def thinking_switch(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the template variables to send. A strict server may refuse them, so an unused one is left out."""
    return {SWITCH: variables[SWITCH]} if SWITCH in variables and SWITCH in str(tokenizer.chat_template) else {}


def possible_prompts(tokenizer: Tokenizer, chat: Chat) -> Iterator[str]:
    """Yields each prompt that a server may rightly write with this template, the likeliest first. A server has its own
    date, and its own default for thinking."""
    switches = [{}, *({SWITCH: is_on, "thinking": is_on} for is_on in (True, False))]
    for days in (0, -1, 1):
        today = {"strftime_now": (date.today() + timedelta(days)).strftime}
        for switch in [chat.variables] if chat.variables else switches:
            options = {"tools": chat.tools, "add_generation_prompt": True, **today, **switch}
            yield render(tokenizer, list(chat.messages), **options)


def closest_prompt(tokenizer: Tokenizer, chat: Chat, count: int | None) -> tuple[str, list[int]]:
    """Returns the text and the tokens of the possible prompt whose length is nearest to the server's `count`."""
    found = []
    for text in possible_prompts(tokenizer, chat):
        found.append((text, tokenizer.encode(text, add_special_tokens=False)))
        if count in (None, len(found[-1][1])):
            return found[-1]
    return found[0]


def likeliest(transcripts: Sequence[Transcript], prompt: list[int], reader: Engine) -> Transcript:
    """Returns the transcript whose hidden tokens the model that reads it finds likeliest."""
    if len(transcripts) == 1:
        return transcripts[0]
    ends = [max((place + 1 for place, top in enumerate(x.tops) if not top), default=0) for x in transcripts]
    # The first listed token after the hidden ones shows whether any are missing there.
    starts = [transcript.tokens[: end + 1] for transcript, end in zip(transcripts, ends, strict=True)]
    hidden = reader.hidden([prompt + tokens[:-1] for tokens in starts], list(map(len, starts)))
    each = np.split(hidden, np.cumsum(list(map(len, starts)))[:-1])
    totals = [reader.score(x, np.arange(len(x)), np.array(y))[0].sum() for x, y in zip(each, starts, strict=True)]
    return transcripts[int(np.argmax(totals))]


def passage_of(prompt: list[int], transcript: Transcript, record: Record) -> Passage:
    tokens = prompt + transcript.tokens[:-1]
    return Passage(tokens, tokens, len(transcript.tokens), record, transcript.tops)


def answered_passages(
    task: str, engine: RemoteEngine, reader: Engine, chats: Sequence[Chat], records: Sequence[Record]
) -> list[Passage]:
    """Has the server answer. The float model, `reader`, gets its own template's prompt, so a wrong one is a loss."""
    tokenizer, server = engine.tokenizer, engine.server
    transcriber = Transcriber(tokenizer, Spellings.of(tokenizer, engine.vocabulary))
    passages = []
    for chat, answer, record in zip(chats, server.answers(task, chats, server.top_count), records, strict=True):
        text, prompt = closest_prompt(tokenizer, chat, answer.prompt_tokens)
        transcript = likeliest(transcriber.transcripts(answer, text), prompt, reader)
        _require_readable(server, answer, transcript, len(prompt))
        if reader.max_context and len(prompt) + len(transcript.tokens) > reader.max_context:
            transcript = transcript.cut(max(reader.max_context - len(prompt), 0))
        passages.append(passage_of(prompt[-(reader.max_context or 0) :], transcript, record | {"answer": answer.text}))
    return passages


def _require_readable(server: ChatServer, answer: Answer, transcript: Transcript, prompt_length: int) -> None:
    if transcript.stranger:
        raise InputError(
            f"{server.label} writes tokens that the float model's vocabulary lacks, so they can't be compared. "
            "Give the float model that it serves."
        )
    if answer.prompt_tokens not in (None, prompt_length):
        notice_once(
            f"{server.label} makes other prompts than the float model's template and tokenizer do, which counts as a "
            "loss. `woq diagnose URL --file FILE` shows how they differ."
        )
    if answer.unparsed:
        notice_once(f"{server.label} failed to parse some of its own answers, so those can't be scored.")
