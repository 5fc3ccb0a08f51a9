"""The task `chat_fidelity`: divergence from the float model on the assistant's turns. Each turn is a passage.

Each model renders and tokenizes the conversation so far with its own template and tokenizer, so a wrong template shows
as a loss. Both models read the turn itself as the float model's tokens, since the positions must match. Text in the
data that spells a special token is read as plain text, as `woq serve` reads it.

A server that can't score a given turn writes the turn itself, and the float model reads that.
"""

from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import InputError
from woqtool.engines.interface import Engine
from woqtool.engines.remote.chat import Chat
from woqtool.engines.remote.engine import RemoteEngine
from woqtool.evaluation import divergence, on_policy
from woqtool.evaluation.batching import Shard, part_of
from woqtool.evaluation.divergence import Divergences, Passage, Reference
from woqtool.evaluation.fidelity import default_text
from woqtool.evaluation.turns import (
    CONTEXT,
    Turn,
    fitted,
    prompt_tokens,
    read_turns,
    record_of,
    render,
    require_template,
)
from woqtool.tokenization.chat import Message, text_of
from woqtool.tokenization.chat_format import RecordedChats
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings

TASK = "chat_fidelity"
PROMPTS = Path(__file__).with_name("chat_prompts.jsonl")  # A model wrote these.
ANSWER_TOKENS = 64  # the longest answer that the float model or a server generates
PLACEHOLDER = "WOQ_REPLY"  # stands for a reply, to find where the template starts one
# For a server, the built-in prompts at these places follow so many characters of prose, since a long prefill has
# kernels of its own.
PREAMBLES = {1: 500, 6: 2600, 17: 1100, 26: 5000, 36: 1700}
ALONE_EVERY = 4  # A server gets every fourth prompt alone, as it does a long one, and the others several at once.
LONG_PROMPT = 256  # in tokens


def read(path: Path | None, limit: int | None) -> list[Turn]:
    return read_turns(TASK, path or PROMPTS, limit)


def measure(
    turns: list[Turn], engine: Engine, reference: Reference, settings: "EvalSettings", context: int | None, shard: Shard
) -> Divergences:
    for tokenizer in (reference.engine.tokenizer, engine.tokenizer):
        require_template(TASK, tokenizer)
    if isinstance(engine, RemoteEngine) and not engine.scores_prompts:
        written = _servers_passages(turns, engine, reference, settings, context, shard)
        found = divergence.measure(TASK, written, engine, reference, settings.batch_size)
        return replace(found, runtime=on_policy.runtime_facts(engine.server))
    given = part_of(passages(turns, reference, engine.tokenizer, settings, context), shard)
    return divergence.measure(TASK, given, engine, reference, settings.batch_size)


def _servers_passages(
    turns: list[Turn],
    engine: RemoteEngine,
    reference: Reference,
    settings: "EvalSettings",
    context: int | None,
    shard: Shard,
) -> list[Passage]:
    """Has the server answer each turn. A reply in the data is not used."""
    tokenizer, variables = engine.tokenizer, settings.template_variables()
    context = on_policy.usable_context(engine, context, CONTEXT)
    most, switch = min(ANSWER_TOKENS, context // 2), on_policy.thinking_switch(tokenizer, variables)
    is_built_in = turns == read(None, len(turns))
    places = part_of(settings.places(TASK, len(turns)), shard)
    chats = []
    for place in places:
        turn = _with_preamble(turns[place], PREAMBLES.get(place, 0)) if is_built_in else turns[place]
        turn = fitted(tokenizer, turn, variables, context - most)
        is_alone = place % ALONE_EVERY == 0 or len(prompt_tokens(tokenizer, turn, variables)) > LONG_PROMPT
        chats.append(Chat(turn["messages"], most, turn["tools"], switch, is_alone))
    records = [record_of(place, turns[place]) for place in places]
    return on_policy.answered_passages(TASK, engine, reference.engine, chats, records)


def _with_preamble(turn: Turn, characters: int) -> Turn:
    if not characters:
        return turn
    *earlier, question = turn["messages"]
    content = f"{default_text()[:characters]}\n\nNow for something else. {question['content']}"
    return turn | {"messages": [*earlier, {**question, "content": content}]}


def passages(
    turns: list[Turn], reference: Reference, tokenizer: Tokenizer, settings: "EvalSettings", context: int | None
) -> list[Passage]:
    engine = reference.engine
    places = settings.places(TASK, len(turns))
    turns = [turns[place] for place in places]
    context = context or min(CONTEXT, engine.max_context or CONTEXT)
    variables = settings.template_variables()
    parsed = [prompt_tokens(engine.tokenizer, turn, variables) for turn in turns]
    chats = RecordedChats(engine.tokenizer, engine.stop_tokens)

    def write(messages: list[Message], tools: Any) -> str:
        return render(engine.tokenizer, messages, tools=tools, add_generation_prompt=True, **variables)

    prompts = [chats.escaped_tokens(write, x["messages"], x["tools"]) or y for x, y in zip(turns, parsed, strict=True)]
    most = min(ANSWER_TOKENS, context // 2)  # A prompt loses its start if it leaves no room for the answer.
    open_ended = [prompt[most - context :] for prompt, turn in zip(prompts, turns, strict=True) if not turn["reply"]]
    answers = iter(reference.answers(open_ended, most))
    made = []
    for place, turn, prompt, unescaped in zip(places, turns, prompts, parsed, strict=True):
        answer = _reply_tokens(engine, chats, turn, variables) if turn["reply"] else next(answers)
        answer = answer[: max(context - len(prompt), context // 2)]
        record = record_of(place, turn) | {"target": engine.tokenizer.decode(answer, skip_special_tokens=True)}
        # llama.cpp can't read a special token's spelling as plain text. So if the two tokenizers agree, both models get
        # the float model's escaped prompt. If they differ, each gets its own prompt with special tokens parsed.
        own = prompt_tokens(tokenizer, turn, variables)
        own, prompt = (prompt, prompt) if own == unescaped else (own, unescaped)
        made.append(Passage((own + answer[:-1])[-context:], (prompt + answer[:-1])[-context:], len(answer), record))
    return made


def _reply_tokens(engine: Engine, chats: RecordedChats, turn: Turn, variables: dict[str, Any]) -> list[int]:
    """Returns the reply's tokens as the template writes them, through the stop token. Raises if there are none."""
    tokenizer = engine.tokenizer

    def write(messages: list[Message], tools: Any) -> str:
        return _reply_text(tokenizer, {"messages": messages[:-1], "reply": messages[-1]}, {"tools": tools, **variables})

    given = [*turn["messages"], turn["reply"]], turn["tools"]
    tokens = chats.escaped_tokens(write, *given) or tokenizer.encode(write(*given), add_special_tokens=False)
    end = next((place for place, token in enumerate(tokens) if token in engine.stop_tokens), len(tokens))
    if not tokenizer.decode(tokens[:end]).strip():
        raise InputError(
            f"The chat template writes nothing for an assistant's turn, so {TASK} has nothing to score there. "
            "Remove that turn from the data, or correct the template."
        )
    return tokens[: end + 1]


def _reply_text(tokenizer: Tokenizer, turn: Turn, options: dict[str, Any]) -> str:
    def ending_with(reply: Message) -> str:
        return render(tokenizer, [*turn["messages"], reply], **options)

    reply = turn["reply"]
    before, after = render(tokenizer, turn["messages"], add_generation_prompt=True, **options), ending_with(reply)
    if reply.get("tool_calls") and after == ending_with({key: reply[key] for key in reply.keys() - {"tool_calls"}}):
        raise InputError(
            f"The chat template has no place for the tool calls in the data of {TASK}, so they can't be scored. "
            "Remove those turns, or write each call as the turn's content."
        )
    if after.startswith(before):
        return after.removeprefix(before)
    # Some templates open a new turn differently from a finished one, for instance with an empty thinking block.
    if not reply.get("tool_calls"):
        return text_of(reply["content"])
    opening = ending_with({"role": "assistant", "content": PLACEHOLDER}).rpartition(PLACEHOLDER)[0]
    return after[len(commonprefix([opening, after])) :]  # noqa: RUF071 (these are texts, not paths)
