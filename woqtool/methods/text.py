"""Calibration text from a file or a Hub data set, as windows of token ids."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.engine.interface import Tokenizer, added_prefix, leading_tokens
from woqtool.errors import InputError, first_line
from woqtool.evaluation.data import RECORD_SUFFIXES, read_plain, read_records
from woqtool.models.hub_data import stream_dataset
from woqtool.progress import notice

FILE_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".raw", ".md", ".gz")
MOST_EMPTY_RECORDS = 100_000  # in a row: a Hub data set may never end

Document = str | list[dict[str, Any]]  # text, or a conversation


def is_file_name(calibration: str) -> bool:
    """Anything else is a data set on the Hub: OWNER/NAME, or OWNER/NAME:SUBSET."""
    path = Path(calibration)
    named_so = path.suffix.lower() in FILE_SUFFIXES or calibration.startswith((".", "~")) or len(path.parts) != 2
    return named_so or path.is_absolute() or path.exists()


def calibration_file(calibration: str) -> Path:
    path = Path(calibration).expanduser()
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{calibration} {state}. --calibration takes self, a file, or a Hub data set as OWNER/NAME.")
    return path


def open_documents(calibration: str) -> Iterable[Document]:
    if not is_file_name(calibration):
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
        fields = {key.strip().lower(): value for key, value in record.items()}
        messages, text = fields.get("messages"), fields.get("text")
        if isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages):
            document: Document = messages
        elif "text" in fields and isinstance(text, str | None) and messages is None:
            document = text if text and text.strip() else ""
        else:
            raise InputError(
                f"Record {number} of {label} has neither a text, nor messages with a role and content each. "
                f"Its fields are: {', '.join(record)}."
            )
        empty = 0 if document else empty + 1
        if document:
            yield document
        elif empty > MOST_EMPTY_RECORDS:
            return


def render_chat(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    """On a fixed date, for templates that tell it: the same settings must give the same checkpoint."""
    return tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=date(2025, 1, 1).strftime)


def cut_windows(
    documents: Iterable[Document], tokenizer: Tokenizer, samples: int, length: int, label: str
) -> NDArray[np.int64]:
    """The first windows of the documents, with EOS between texts. Each starts with BOS if the tokenizer adds one."""
    prefix = added_prefix(tokenizer)
    step = max(length - len(prefix), 1)
    wanted = samples * step
    tokens: list[int] = []
    for document in documents:
        if isinstance(document, str) and tokens and tokenizer.eos_token_id is not None:
            tokens.append(tokenizer.eos_token_id)
        text = document if isinstance(document, str) else _conversation(tokenizer, document, label)
        tokens += leading_tokens(text, tokenizer, wanted + len(prefix) + 1 - len(tokens)) if text.strip() else []
        if not isinstance(document, str) and prefix and tokens[: len(prefix)] == prefix:  # the template's own BOS
            del tokens[: len(prefix)]
        if len(tokens) > wanted:
            break
    if len(tokens) < 2:
        raise InputError(f"{label} holds no text to calibrate on. Give a file with some, or use --calibration self.")
    if len(tokens) < wanted:
        samples = -(-len(tokens) // step)
        step = len(tokens) // samples  # shorter windows, so that next to nothing is left out
        notice(
            f"{label} has {len(tokens):,} tokens, where --samples and --seq-len ask for {wanted:,}. They make "
            f"{samples} window{'s' * (samples != 1)} of {step}; more text would give a better checkpoint."
        )
    return np.array([prefix + tokens[index * step : (index + 1) * step] for index in range(samples)], np.int64)


def _conversation(tokenizer: Tokenizer, messages: list[dict[str, Any]], label: str) -> str:
    if not tokenizer.chat_template:
        raise InputError(f"{label} holds chat messages, and the model has no chat template. Give it plain text.")
    try:
        return render_chat(tokenizer, messages)
    except Exception as error:
        raise InputError(f"The model's chat template refuses messages in {label}: {first_line(error)}.") from error
