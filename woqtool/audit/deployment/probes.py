"""The chats that a server is asked. With the default context they let it write fewer than 1,500 tokens."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from woqtool.base.errors import InputError
from woqtool.engines.remote.chat import Chat
from woqtool.evaluation import chat_fidelity, chat_health
from woqtool.evaluation.long_fidelity import QUESTIONS, RETOKENIZED, depth_edges
from woqtool.evaluation.long_text import built_in_logbook, text_with_facts
from woqtool.evaluation.on_policy import SPARE_TOKENS
from woqtool.evaluation.turns import Turn, fitted, prompt_tokens
from woqtool.tokenization.chat import FIXED_DATE, Message
from woqtool.tokenization.interface import Tokenizer
from woqtool.tokenization.reply_formats import reply_format
from woqtool.tokenization.samples import CONVERSATION

SHORT, TOOLS, DEEP = "short", "tools", "deep"
ANSWER_TOKENS = 32
# The short prompts that go alone have lengths of every remainder modulo this, as do those that go at once, since a
# prefill kernel may be wrong only for a full or only for a partial tile.
TILE = 16
PADDING = "Please answer as well as you can and do not worry at all if it is not quite what I had in mind today"
AWKWARD = "Sum  1234567, $89.50 and 3e-10;\tisn't it ÉASY?\n\n    def f(x): return x**2 🙂"
SPECIAL_CHATS: tuple[list[Message], ...] = (
    [{"role": "system", "content": "Be brief."}, *CONVERSATION],
    list(CONVERSATION),
    [{"role": "user", "content": AWKWARD}],
)


@dataclass(frozen=True)
class Probe:
    kind: str
    chat: Chat


def probes(tokenizer: Tokenizer, context: int, server_context: int | None) -> list[Probe]:
    """`tokenizer` has the chat template by which the prompts are measured. The long prompts go to `context` tokens
    even if the server holds fewer, since it must then refuse them and not cut them."""
    most = min(ANSWER_TOKENS, context // 4)
    room = min(context, server_context or context) - most - SPARE_TOKENS

    def length(messages: list[Message]) -> int:
        return len(prompt_tokens(tokenizer, _turn(messages), FIXED_DATE))

    found = []
    for index, messages in enumerate(_short_chats(length)):
        turn = fitted(tokenizer, _turn(_padded(messages, index // 2, length)), FIXED_DATE, room)
        found.append(Probe(SHORT, Chat(turn["messages"], most, is_alone=index % 2 == 0)))
    if reply_format(tokenizer, str(tokenizer.chat_template), None).shows_tools:
        with_tools = [turn for turn in chat_health.read(None, 5) if turn["tools"]]
        fitting = [turn for turn in with_tools if len(prompt_tokens(tokenizer, turn, FIXED_DATE)) < context - most]
        found += [Probe(TOOLS, Chat(turn["messages"], most, turn["tools"], is_alone=True)) for turn in fitting]
    ends = [(depth - most - SPARE_TOKENS, question) for depth in depth_edges(context)[1:] for question in QUESTIONS]
    if server_context and server_context < context:  # This answer would pass the end of the server's context.
        ends.append((server_context - most // 4, QUESTIONS[0]))
    text = text_with_facts(built_in_logbook(), [], tokenizer, context)
    for end, question in sorted(ends):
        if (count := end - length([{"role": "user", "content": question}]) - RETOKENIZED) > 0:
            messages = [{"role": "user", "content": f"{tokenizer.decode(text[:count])}\n\n{question}"}]
            found.append(Probe(DEEP, Chat(messages, most, is_alone=True)))
    return found


def _turn(messages: list[Message]) -> Turn:
    return {"messages": messages, "tools": None}


def _short_chats(length: Callable[[list[Message]], int]) -> Iterator[list[Message]]:
    """Yields prompts of many kinds, of which those from `chat_health` have answers short enough to end."""
    varied, brief = (
        [turn["messages"] for turn in task.read(None, None) if not turn["tools"]]
        for task in (chat_fidelity, chat_health)
    )
    special = []
    for messages in SPECIAL_CHATS:
        with suppress(InputError):  # Some templates refuse a system message.
            length(messages)
            special.append(messages)
    yield from [*brief[:10], *special, *varied][: 2 * TILE]


def _padded(messages: list[Any], remainder: int, length: Callable[[list[Message]], int]) -> list[Message]:
    *earlier, last = messages
    words = PADDING.split()
    for count in range(len(words)):
        padded = [*earlier, last | {"content": " ".join([last["content"], *words[:count]])}]
        if length(padded) % TILE == remainder:
            return padded
    return messages
