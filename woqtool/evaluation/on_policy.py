"""Turns a server's own answers into passages, for a server that gives log-probabilities only for what it writes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np

from woqtool.base.errors import InputError, MachineError
from woqtool.base.progress import notice_once
from woqtool.engines.interface import Engine
from woqtool.engines.remote.chat import SWITCH, Answer, Chat, ChatServer
from woqtool.engines.remote.engine import RemoteEngine
from woqtool.engines.remote.transcript import Spellings, Transcriber, Transcript
from woqtool.evaluation.divergence import Passage
from woqtool.evaluation.scores import Record
from woqtool.evaluation.turns import render
from woqtool.tokenization.interface import Tokenizer, added_prefix

DATE = "strftime_now"  # the function by which a template writes the date
MOST_UNPARSED, MOST_EMPTY = 0.04, 0.2  # the shares of a task's answers that may go unscored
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
        today = {DATE: (date.today() + timedelta(days)).strftime}
        for switch in [chat.variables] if chat.variables else switches:
            options = {"tools": chat.tools, "add_generation_prompt": True, **today, **switch}
            yield render(tokenizer, list(chat.messages), **options)


def possible_tokens(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """Returns a prompt's tokens, and also with the BOS that llama.cpp adds if the template writes none."""
    prefix, tokens = added_prefix(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    return [tokens] if tokens[: len(prefix)] == prefix else [tokens, prefix + tokens]


def _closest_prompt(server: ChatServer, tokenizer: Tokenizer, chat: Chat, count: int | None) -> tuple[str, list[int]]:
    """Returns the text and the tokens of a possible prompt that has the server's `count`, or else of the likeliest."""
    texts: Iterable[str] = possible_prompts(tokenizer, chat)
    if DATE in str(tokenizer.chat_template) and (shown := server.prompt_of(chat)):  # Dates have equal counts.
        texts = sorted(texts, key=lambda text: not text.endswith(shown))
    tried = []
    for pair in ((text, tokens) for text in texts for tokens in possible_tokens(tokenizer, text)):
        if count in (None, len(pair[1])):
            return pair
        tried.append(pair)
    return tried[0]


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
    answers = server.answers(task, chats, server.top_count)
    for chat, answer, record in zip(chats, answers, records, strict=True):
        text, prompt = _closest_prompt(server, tokenizer, chat, answer.prompt_tokens)
        transcript = likeliest(transcriber.transcripts(answer, text), prompt, reader)
        _require_readable(server, answer, transcript, len(prompt))
        if reader.max_context and len(prompt) + len(transcript.tokens) > reader.max_context:
            transcript = transcript.cut(max(reader.max_context - len(prompt), 0))
        passages.append(passage_of(prompt[-(reader.max_context or 0) :], transcript, record | {"answer": answer.text}))
    unparsed = [
        answer.unparsed for chat, answer in zip(chats, answers, strict=True) if answer.unparsed and not chat.tools
    ]
    if len(unparsed) > MOST_UNPARSED * len(chats):
        raise unscored(server, f"fails to parse {len(unparsed)} of its {len(chats)} answers ({unparsed[0]})")
    if (empty := sum(not any(passage.tops or ()) for passage in passages)) > max(MOST_EMPTY * len(chats), 1):
        raise unscored(server, f"lists no token that woq can read in {empty} of its {len(chats)} answers")
    return passages


def unscored(server: ChatServer, what: str) -> MachineError:
    """Returns the error for a score that would leave out just those answers in which a fault may show."""
    return MachineError(
        f"{server.label} {what}, so it can't be scored. Check it with `woq diagnose URL --file FILE`. "
        "If it lists nothing for reasoning, add --thinking off."
    )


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
