import sys
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import typer

import woqtool
from woqtool.base.errors import InputError
from woqtool.base.option import options_of, take
from woqtool.base.progress import notice, status
from woqtool.cli import options
from woqtool.cli.output import show_written
from woqtool.engines.sampling import GenerationOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH
from woqtool.tokenization.interface import TooLong

ANSWER_TOKENS = 2048
HELP = "Ctrl-C stops an answer. End a line with \\ to go on writing. /clear starts again, and /exit or Ctrl-D leaves."
# The flags have no defaults, so that the model's generation config decides whatever isn't given.
FLAGS = [replace(one, default=None) for key, one in options_of(GenerationOptions).items() if key != "chat"]

Messages = list[dict[str, str]]


@options.with_flags(FLAGS, options.RUNTIME, options.SPECULATION)
def chat(
    path: options.ModelPath = DEFAULT_PATH,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Talk to a checkpoint or a GGUF in the terminal. It samples as the model's own config says."""
    chosen = {name: value for name, value in take(given, GenerationOptions).items() if value is not None}
    GenerationOptions(**chosen)  # This validates the options before the model is loaded.
    model = woqtool.Generator(path, **given)
    if not model.has_chat_template:
        raise InputError(f"{path} has no chat template. Use `woq generate`, or quantize the model's instruct version.")
    settings = model.sampling_defaults | {"system": system} | chosen
    if not settings["temperature"] and chosen.keys() & {"top_k", "top_p", "min_p"}:
        notice("--top-k, --top-p and --min-p have no effect at temperature 0. Add --temperature to sample.")
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and earlier lines)
        status(HELP)
    else:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]

    history: Messages = []
    while (said := _read_message()) not in (None, "/exit", "/quit"):
        if said == "/clear":
            history = []
        elif said == "/help":
            status(HELP)
        elif said:
            try:
                history = _with_answer(model, [*history, {"role": "user", "content": said}], settings)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                notice(str(error))


def _read_message() -> str | None:
    """Returns the next message, or None at the end of the input."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            lines.append(input(("... " if lines else ">>> ") if sys.stdin.isatty() else ""))
    except EOFError:
        if not lines:
            return None
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _with_answer(model: "woqtool.Generator", messages: Messages, settings: dict[str, Any]) -> Messages:
    """Prints the model's answer, and returns the history with it. After a Ctrl-C, the answer is the text so far."""
    pieces: list[str] = []

    def show(text: str) -> None:
        pieces.append(text)
        show_written(text)

    most = settings.get("max_new_tokens", ANSWER_TOKENS)
    try:
        messages = _fitted(model, messages, most, settings)
        room = (model.context or sys.maxsize) - model.count_tokens(messages, **settings) + 1
        result = model.generate(messages, on_text=show, **settings | {"max_new_tokens": min(most, room)})
        remark = "The answer was cut off at its limit." if result.stop_reason == "max_new_tokens" else ""
    except KeyboardInterrupt:
        remark = "Stopped."
    print(flush=True)
    if remark:
        status(remark)
    return [*messages, {"role": "assistant", "content": "".join(pieces)}] if pieces else messages[:-1]


def _fitted(model: "woqtool.Generator", messages: Messages, answer: int, settings: dict[str, Any]) -> Messages:
    """Drops the oldest turns from a nearly full context until half is free, since each cut costs a new prefill."""
    if (context := model.context) is None:
        return messages

    def tokens(first: int) -> int:
        try:
            return model.count_tokens(messages[first:], **settings)
        except TooLong:
            return sys.maxsize

    if tokens(0) <= context - min(answer, context // 4):
        return messages
    last = len(messages) - 1
    model.count_tokens(messages[last:], **settings)  # This raises if the last message alone is too long.
    first = next((first for first in range(2, last, 2) if tokens(first) <= context // 2), last)
    if first:
        notice(f"The context of {context:,} tokens is nearly full, so the oldest {first} messages are forgotten.")
    return messages[first:]
