"""The task `chat_fidelity`: divergence from the float model on the assistant's turns. Each turn is a passage.

Each model renders and tokenizes the conversation so far with its own template and tokenizer, so a wrong template shows
as a loss. Both models read the turn itself as the float model's tokens, since the positions must match. Text in the
data that spells a special token is read as plain text, as `woq serve` reads it.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import InputError, first_line
from woqtool.base.progress import progress
from woqtool.data.files import read_records
from woqtool.data.records import Conversation, has_question, read_record
from woqtool.engines.interface import Engine
from woqtool.evaluation.divergence import Passage, Reference
from woqtool.evaluation.scores import RECORD_CHARACTERS
from woqtool.tokenization.chat import Message, render_chat, text_of
from woqtool.tokenization.chat_format import RecordedChats
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings

TASK = "chat_fidelity"
ANSWER_TOKENS = 64  # the longest answer that the float model generates
ANSWERS_AT_ONCE = 32
CONTEXT = 2048  # in tokens, unless --context is given
MAX_TURNS = 20_000
PLACEHOLDER = "WOQ_REPLY"  # stands for a reply, to find where the template starts one

Turn = dict[str, Any]  # the `messages` so far, the `tools`, and the assistant's `reply` unless the model is to write it


def read(path: Path | None, limit: int | None) -> list[Turn]:
    """Returns the turns to score, from the file or else from the prompts that ship with woq, which a model wrote."""
    most = min(limit, MAX_TURNS + 1) if limit else MAX_TURNS + 1
    turns = list(islice(_turns(path or Path(__file__).with_name("chat_prompts.jsonl")), most))
    if not 0 < len(turns) <= MAX_TURNS:
        raise InputError(f"{TASK} takes from 1 to {MAX_TURNS:,} turns. Give other data, or a lower --limit.")
    return turns


def _turns(path: Path) -> Iterator[Turn]:
    for number, record in enumerate(read_records(path, TASK), 1):
        found = read_record(record)
        if found == "" and has_question(record):
            raise InputError(
                f"Record {number} of {path} has an empty answer, so {TASK} has nothing to score there. Fill it in, or "
                "remove the record. For the float model to answer, leave out the answer's field."
            )
        if isinstance(found, str):
            found = Conversation([{"role": "user", "content": found}] if found.strip() else [])
        if found is None:
            raise InputError(
                f"Record {number} of {path} is no prompt or conversation. Its fields are: {', '.join(record)}."
            )
        messages, tools = found.messages, found.tools or None
        for place, message in enumerate(messages):
            if place and message["role"] == "assistant":
                with suppress(ValueError, TypeError):  # `_render` reports content that isn't text.
                    if not text_of(message["content"]).strip() and not message.get("tool_calls"):
                        raise InputError(
                            f"Record {number} of {path} has an assistant's turn with neither text nor tool calls, so "
                            f"{TASK} has nothing to score there. Fill in that turn, or remove it."
                        )
                yield {"messages": messages[:place], "tools": tools, "reply": message}
        if messages and messages[-1]["role"] != "assistant":
            yield {"messages": messages, "tools": tools, "reply": None}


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
        return _render(engine.tokenizer, messages, tools=tools, add_generation_prompt=True, **variables)

    prompts = [chats.escaped_tokens(write, x["messages"], x["tools"]) or y for x, y in zip(turns, parsed, strict=True)]
    open_ended = [prompt for prompt, turn in zip(prompts, turns, strict=True) if not turn["reply"]]
    answers = iter(_float_answers(reference, open_ended, context))
    made = []
    for place, turn, prompt, unescaped in zip(places, turns, prompts, parsed, strict=True):
        answer = _reply_tokens(engine, chats, turn, variables) if turn["reply"] else next(answers)
        answer = answer[: max(context - len(prompt), context // 2)]
        record = {
            "passage": place,
            "prompt": str(turn["messages"][-1]["content"])[-RECORD_CHARACTERS:],
            "target": engine.tokenizer.decode(answer, skip_special_tokens=True),
        }
        # llama.cpp can't read a special token's spelling as plain text. So if the two tokenizers agree, both models get
        # the float model's escaped prompt. If they differ, each gets its own prompt with special tokens parsed.
        own = prompt_tokens(tokenizer, turn, variables)
        own, prompt = (prompt, prompt) if own == unescaped else (own, unescaped)
        made.append(Passage((own + answer[:-1])[-context:], (prompt + answer[:-1])[-context:], len(answer), record))
    return made


def _float_answers(reference: Reference, prompts: list[list[int]], context: int) -> list[list[int]]:
    """Returns the float model's greedy answers. A prompt loses its start if it leaves no room for the answer."""
    most = min(ANSWER_TOKENS, context // 2)
    answers = []
    with progress("The float model's answers", len(prompts)) as advance:
        for start in range(0, len(prompts), ANSWERS_AT_ONCE):
            batch = [prompt[most - context :] for prompt in prompts[start : start + ANSWERS_AT_ONCE]]
            answers += reference.answers(batch, most)
            advance(len(batch))
    return answers


def prompt_tokens(tokenizer: Tokenizer, turn: Turn, variables: dict[str, Any]) -> list[int]:
    """Returns the tokens of a turn's prompt as a chat server makes them, with a BOS only if the template writes one."""
    text = _render(tokenizer, turn["messages"], tools=turn["tools"], add_generation_prompt=True, **variables)
    if not (tokens := tokenizer.encode(text, add_special_tokens=False)):
        raise InputError(f"The chat template writes nothing for a conversation of {TASK}. Correct the template.")
    return tokens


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
        return _render(tokenizer, [*turn["messages"], reply], **options)

    reply = turn["reply"]
    before, after = _render(tokenizer, turn["messages"], add_generation_prompt=True, **options), ending_with(reply)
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


def _render(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError(f"{TASK} needs a chat template, and the model has none. Use the task fidelity.")
    try:
        return render_chat(tokenizer, messages, **options)
    except Exception as error:
        raise InputError(f"The chat template refuses a conversation of {TASK}: {first_line(error)}.") from error
