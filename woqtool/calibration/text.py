"""Calibration text from a file or a Hub data set, as windows of token ids."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, first_line
from woqtool.base.progress import notice, notice_once
from woqtool.base.text import counted
from woqtool.data.files import RECORD_SUFFIXES, read_plain, read_records
from woqtool.data.records import SHAPES, Conversation, field_names, has_question, read_record
from woqtool.tokenization.chat import FIXED_DATE, Message, render_chat
from woqtool.tokenization.chat_format import RecordedChats
from woqtool.tokenization.interface import Tokenizer, added_prefix, leading_tokens

FILE_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".raw", ".md", ".gz")
MOST_EMPTY_RECORDS = 100_000  # Reading stops after this many in a row, since a Hub data set may never end.
BUNDLED = "the text that ships with woq"
MOST_QUICK_TOKENS = 5120  # The text of `quick` is cut here if a tokenizer, such as one of bytes, makes more.
GIVEN_PER_BROAD = 4  # One window of bundled text is added for this many of the user's, while it lasts.

Document = str | Conversation


def is_file_name(calibration: str) -> bool:
    """Whether `--calibration` names a file, rather than a Hub data set as OWNER/NAME, or OWNER/NAME:SUBSET."""
    path = Path(calibration)
    looks_like_file = path.suffix.lower() in FILE_SUFFIXES or calibration.startswith((".", "~")) or len(path.parts) != 2
    return looks_like_file or path.is_absolute() or path.exists()


def calibration_file(calibration: str) -> Path:
    path = Path(calibration).expanduser()
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{calibration} {state}. --calibration takes self, a file, or a Hub data set as OWNER/NAME.")
    return path


def open_documents(calibration: str) -> Iterable[Document]:
    if not is_file_name(calibration):
        from woqtool.locations.hub import stream_dataset

        return _documents(stream_dataset(calibration), calibration)
    path = calibration_file(calibration)
    if path.suffix.lower() in (".gz", ".zst", ".zip"):
        raise InputError(f"{calibration} is compressed. Unpack it first; its first megabyte or so is enough.")
    if path.suffix.lower() in RECORD_SUFFIXES:
        return _documents(read_records(path, ""), calibration)
    return [read_plain(path)]


def _documents(records: Iterable[Mapping[str, Any]], label: str) -> Iterator[Document]:
    empty = 0
    for number, record in enumerate(records, 1):
        document = read_record(record)
        if document is None:
            raise InputError(f"Record {number} of {label} is not {SHAPES}. Its fields are: {field_names(record)}.")
        if document == "" and has_question(record):
            notice_once(f"Records of {label} that have a question and an empty answer are left out.")
        document = "" if isinstance(document, str) and not document.strip() else document
        empty = 0 if document else empty + 1
        if document:
            yield document
        elif empty > MOST_EMPTY_RECORDS:
            return


def cut_windows(
    documents: Iterable[Document], tokenizer: Tokenizer, samples: int, length: int, label: str
) -> NDArray[np.int64]:
    """Returns the documents' first windows, with EOS between texts. Each starts with BOS if the tokenizer adds one."""
    prefix = added_prefix(tokenizer)
    step = max(length - len(prefix), 1)
    wanted = samples * step
    tokens: list[int] = []
    chats = cache(lambda: RecordedChats(tokenizer))

    def write(messages: list[Message], tools: Any) -> str:
        return _as_text(tokenizer, Conversation(messages, tools), label)[0]

    for document in documents:
        text, is_chat = _as_text(tokenizer, document, label)
        if not is_chat and tokens and tokenizer.eos_token_id is not None:
            tokens.append(tokenizer.eos_token_id)
        room = wanted + len(prefix) + 1 - len(tokens)
        added = leading_tokens(text, tokenizer, room) if text.strip() else []
        if is_chat and isinstance(document, Conversation):
            added = (chats().escaped_tokens(write, document.messages, document.tools) or added)[:room]
        tokens += added
        if is_chat and prefix and tokens[: len(prefix)] == prefix:  # The template has written its own BOS.
            del tokens[: len(prefix)]
        if len(tokens) > wanted:
            used = len(tokenizer.decode(added)) / max(len(text), 1)
            is_most_of_the_file = isinstance(documents, list) and used > 0.5
            if 2 * len(added) > wanted and not is_most_of_the_file:
                notice(
                    f"One document of {label} supplies {min(len(added) / len(tokens), 1):.0%} of the calibration "
                    f"windows, from its first {min(max(used, 0.01), 1):.0%}, and nothing after that is read. If the "
                    "rest is unlike it, cut the text into shorter records and shuffle them."
                )
            break
    if len(tokens) < 2:
        raise InputError(f"{label} holds no text to calibrate on. Give a file with some, or use --calibration self.")
    if len(tokens) < wanted:
        samples = -(-len(tokens) // step)
        step = len(tokens) // samples  # The windows shrink, so that almost no token is left out.
        notice(
            f"{label} has {len(tokens):,} tokens, where --samples and --seq-len ask for {wanted:,}. They make "
            f"{counted(samples, 'window')} of {step}; more text would give a better checkpoint."
        )
    return np.array([prefix + tokens[index * step : (index + 1) * step] for index in range(samples)], np.int64)


def bundled_documents(name: str = "quick_text.jsonl") -> list[Document]:
    """Returns text that ships with woq, which is model-written: prose, conversations and code."""
    with resources.as_file(resources.files(__package__).joinpath(name)) as path:
        return list(_documents(read_records(path, ""), BUNDLED))


def quick_windows(tokenizer: Tokenizer, length: int) -> NDArray[np.int64]:
    documents, tokens = _counted(bundled_documents(), tokenizer)
    return cut_windows(documents, tokenizer, max(min(tokens, MOST_QUICK_TOKENS) // length, 1), length, BUNDLED)


def broad_windows(tokenizer: Tokenizer, length: int, given: int) -> NDArray[np.int64]:
    """Returns the windows of bundled text to add to `given` windows of the user's.

    One kind of text lacks many common tokens, and a solver moves its errors to wherever it sees no input."""
    documents, tokens = _counted(bundled_documents("broad_text.jsonl") + bundled_documents(), tokenizer)
    if tokens < length or given < GIVEN_PER_BROAD:
        return np.empty((0, length), np.int64)
    return cut_windows(documents, tokenizer, tokens // length, length, BUNDLED)[: given // GIVEN_PER_BROAD]


def _counted(documents: Iterable[Document], tokenizer: Tokenizer) -> tuple[list[Document], int]:
    """Returns the documents as the tokenizer can render them, and their number of tokens."""
    usable = [_for_tokenizer(tokenizer, document) for document in documents]
    texts = (_as_text(tokenizer, document, BUNDLED)[0] for document in usable)
    return usable, sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)


def _for_tokenizer(tokenizer: Tokenizer, document: Document) -> Document:
    """Returns the document, as plain text if it is a conversation that the chat template can't render."""
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        with suppress(InputError):
            _as_text(tokenizer, document, BUNDLED)
            return document
        notice_once("The chat template refuses a plain question and answer, so those are joined as plain text.")
    return _joined(document)


def _joined(conversation: Conversation) -> str:
    return "\n\n".join(str(message["content"]) for message in conversation.messages)


def _as_text(tokenizer: Tokenizer, document: Document, label: str) -> tuple[str, bool]:
    """Returns the document's text, and whether the chat template rendered it."""
    if isinstance(document, str):
        return document, False
    if not tokenizer.chat_template:
        if not document.is_pair:
            raise InputError(f"{label} holds chat messages, and the model has no chat template. Give it plain text.")
        notice_once(f"The model has no chat template, so the prompts and answers of {label} are joined as plain text.")
        return _joined(document), False
    try:
        return render_chat(tokenizer, document.messages, tools=document.tools or None, **FIXED_DATE), True
    except Exception as error:
        raise InputError(f"The model's chat template refuses messages in {label}: {first_line(error)}.") from error
