"""The task `chat_health`: how often free generation goes wrong, beside how often the float model's does.

Decoding is greedy, so that the answers can be repeated and paired. The built-in prompts ask for short answers.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from woqtool.base.errors import InputError
from woqtool.base.progress import progress
from woqtool.engines.interface import Engine, greedy_tokens
from woqtool.engines.remote.chat import Answer, Chat
from woqtool.engines.remote.engine import RemoteEngine
from woqtool.evaluation import on_policy
from woqtool.evaluation.batching import Shard
from woqtool.evaluation.divergence import ANSWERS_AT_ONCE, Reference
from woqtool.evaluation.scores import Metric, Record, TaskScores
from woqtool.evaluation.tool_calls import Call, Tools, holds_unparsed_call, parse_answer
from woqtool.evaluation.turns import (
    CONTEXT,
    THINKING_TOKENS,
    Turn,
    fitted,
    prompt_tokens,
    read_turns,
    record_of,
    require_template,
)
from woqtool.tokenization.reply_formats import ReplyFormat, reply_format

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings

TASK = "chat_health"
PROMPTS = Path(__file__).with_name("health_prompts.jsonl")  # A model wrote these.
METRICS = ("loop_rate", "unfinished_rate", "bad_call_rate", "same_call_rate")
ANSWER_TOKENS = 256  # An answer that is longer is unfinished.
# A loop is a piece of text that is written at least LOOP_REPEATS times in a row, over at least LOOP_CHARACTERS.
LOOP_REPEATS, LOOP_CHARACTERS = 3, 100


@dataclass(frozen=True)
class Outcome:
    text: str
    loops: bool
    has_ended: bool
    calls: list[Call] | None  # None if a call is bad
    tokens: int
    length: int  # of the prompt and the answer, in tokens


def read(path: Path | None, limit: int | None) -> list[Turn]:
    turns = read_turns(TASK, path or PROMPTS, limit)
    for turn in turns:
        Tools(turn["tools"] or ())  # A bad schema is reported before any model is loaded.
    return turns


def measure(
    turns: list[Turn], engine: Engine, reference: Reference, settings: "EvalSettings", context: int | None, _: Shard
) -> TaskScores:
    tokenizer, variables = reference.engine.tokenizer, settings.template_variables(generates=True)
    require_template(TASK, tokenizer)
    require_template(TASK, engine.tokenizer)
    replies = reply_format(tokenizer, str(tokenizer.chat_template), getattr(tokenizer, "response_template", None))
    why_no_calls = _why_no_calls(replies, turns)
    places = [place for place, turn in enumerate(turns) if not (why_no_calls and turn["tools"])]
    if not places:
        raise InputError(f"Every chat of {TASK} offers tools, and {why_no_calls}. Give chats without tools.")
    most = ANSWER_TOKENS + (THINKING_TOKENS if settings.thinking == "on" else 0)
    usual = CONTEXT + most - ANSWER_TOKENS
    if isinstance(engine, RemoteEngine):
        context = on_policy.usable_context(engine, context, usual)
    context = context or min(filter(None, (usual, reference.engine.max_context, engine.max_context)))
    most = min(most, context - min(context, CONTEXT) // 2)
    asked = [fitted(tokenizer, turns[place], variables, context - most) for place in places]
    writer = _Writer(asked, variables, replies, most, context)
    answers = writer.on_server(engine) if isinstance(engine, RemoteEngine) else writer.on_engine(engine)
    ours, theirs = (writer.outcomes(each) for each in (answers, writer.on_engine(reference.engine, reference.answers)))
    records = [record_of(place, turns[place]) for place in places]
    with_tools = [index for index, turn in enumerate(asked) if turn["tools"]]
    own, of_float = (_scores(side, theirs, records, with_tools, why_no_calls) for side in (ours, theirs))
    rates = {name: of_float.flat()[name] for name in METRICS}
    return replace(own, reference=of_float, beside={"float_rates": rates})


def describe_rates(rates: Mapping[str, float | None], float_rates: Mapping[str, float | None]) -> str:
    def rate(name: str, words: str) -> str:
        return "" if rates[name] is None else f"{rates[name]:.0%} {words} (the float model: {float_rates[name]:.0%})"

    faults = [rate("loop_rate", "of the answers loop"), rate("unfinished_rate", "don't end")]
    faults.append(rate("bad_call_rate", "of those with tools hold a bad call"))
    same = rates["same_call_rate"]
    calls = "" if same is None else f" It makes {same:.0%} of the float model's calls exactly."
    return f"On {TASK} {', '.join(filter(None, faults))}.{calls}"


def loops(text: str) -> bool:
    """Whether a text repeats itself. All numbers count as equal, since a looping list goes on numbering its items."""
    characters = np.array(list(map(ord, re.sub(r"\d+", "0", text))))
    for period in range(1, len(characters) // LOOP_REPEATS + 1):
        breaks = np.flatnonzero(characters[period:] != characters[:-period])
        longest_run = np.diff(breaks, prepend=-1, append=len(characters) - period).max() - 1
        if longest_run + period >= max(LOOP_REPEATS * period, LOOP_CHARACTERS):
            return True
    return False


def _why_no_calls(replies: ReplyFormat, turns: Sequence[Turn]) -> str | None:
    if not any(turn["tools"] for turn in turns):
        return "no chat offers a tool"
    if not replies.shows_tools:
        return "the chat template shows the model no tools"
    return None if replies.call_field else "woq doesn't know how this model writes a tool call"


@dataclass(frozen=True)
class _Writer:
    """Has a model answer the turns."""

    turns: list[Turn]
    variables: dict[str, Any]
    replies: ReplyFormat
    most_tokens: int
    context: int

    def on_server(self, engine: RemoteEngine) -> list[Answer]:
        """The server's own template and parsers take part, since its users get what those make."""
        switch = on_policy.thinking_switch(engine.tokenizer, self.variables)
        return engine.server.answers(
            TASK, [Chat(x["messages"], self.most_tokens, x["tools"], switch) for x in self.turns]
        )

    def on_engine(
        self, engine: Engine, write: Callable[[list[list[int]], int], list[list[int]]] | None = None
    ) -> list[Answer]:
        tokenizer = engine.tokenizer
        prompts = [prompt_tokens(tokenizer, x, self.variables)[self.most_tokens - self.context :] for x in self.turns]
        # A batch runs until its last answer ends, so the long prompts with tools, whose answers are short, go apart.
        written: dict[int, list[int]] = {}
        for has_tools in (False, True):
            places = [place for place, turn in enumerate(self.turns) if bool(turn["tools"]) == has_tools]
            batch = [prompts[place] for place in places]
            outputs = write(batch, self.most_tokens) if write else _generate(engine, batch, self.most_tokens)
            written |= zip(places, outputs, strict=True)
        answers = []
        for place, (turn, prompt) in enumerate(zip(self.turns, prompts, strict=True)):
            tokens = written[place]
            has_ended = tokens[-1] in engine.stop_tokens
            text = tokenizer.decode(tokens[:-1] if has_ended else tokens)
            parts = parse_answer(self.replies, tokenizer.decode(prompt), turn["tools"], text, has_ended)
            answers.append(Answer(parts, has_ended, len(prompt), len(tokens)))
        return answers

    def outcomes(self, answers: list[Answer]) -> list[Outcome]:
        found = []
        for turn, answer in zip(self.turns, answers, strict=True):
            parts, tokens = answer.parts, answer.new_tokens or 0
            is_unparsed = answer.unparsed or holds_unparsed_call(self.replies, parts.content)
            calls = None if is_unparsed else Tools(turn["tools"] or ()).valid_calls(parts)
            # An answer without tools that the server fails to parse is no better than an unfinished one.
            has_ended = answer.has_ended and not (answer.unparsed and not turn["tools"])
            is_loop = answer.is_aborted or loops(parts.reasoning) or loops(answer.text)
            text = answer.text or answer.unparsed or ""
            found.append(Outcome(text, is_loop, has_ended, calls, tokens, (answer.prompt_tokens or 0) + tokens))
        return found


def _generate(engine: Engine, prompts: list[list[int]], most_tokens: int) -> list[list[int]]:
    outputs = []
    with progress(TASK, len(prompts)) as advance:
        for start in range(0, len(prompts), ANSWERS_AT_ONCE // 4):  # A small batch keeps the progress bar moving.
            outputs += greedy_tokens(engine, batch := prompts[start : start + ANSWERS_AT_ONCE // 4], most_tokens)
            advance(len(batch))
    return outputs


def _scores(
    ours: list[Outcome], theirs: list[Outcome], records: list[Record], with_tools: list[int], why_no_calls: str | None
) -> TaskScores:
    """Returns a model's rates. `theirs` are the float model's outcomes, and `with_tools` the chats that offer tools."""
    outcomes = {
        "loop_rate": [outcome.loops for outcome in ours],
        "unfinished_rate": [not outcome.has_ended for outcome in ours],
        "bad_call_rate": [ours[index].calls is None for index in with_tools],
        "same_call_rate": [ours[index].calls == theirs[index].calls for index in with_tools if theirs[index].calls],
    }
    metrics = {name: Metric.share(each, name == "same_call_rate") for name, each in outcomes.items() if each}
    why = why_no_calls or "the float model makes no valid call"
    records = [record | {"answer": outcome.text} for record, outcome in zip(records, ours, strict=True)]
    tokens, longest = sum(outcome.tokens for outcome in ours), max(outcome.length for outcome in ours)
    unmeasured = {name: why for name in METRICS if name not in metrics}
    return TaskScores(len(ours), metrics, records, tokens, longest, unmeasured=unmeasured)
