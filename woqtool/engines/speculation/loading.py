"""Loads a model for generation together with its draft."""

from dataclasses import replace
from typing import TYPE_CHECKING

from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.engines.choice import load_for_generation
from woqtool.engines.interface import Engine
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.engines.speculation.speculator import Speculator
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.opening import open_model_file
from woqtool.tokenization.interface import MOST_PADDING, backend_of

if TYPE_CHECKING:
    from woqtool.storage.gguf.reader import GgufFile


def load_with_speculator(
    file: "Checkpoint | GgufFile", options: RuntimeOptions, speculation: SpeculationOptions
) -> tuple[Engine, Speculator | None]:
    """The draft is loaded first, since it is the smaller one, so that its faults show early."""
    if speculation.draft is None:
        return load_for_generation(file, options), None if speculation.speculate == "off" else Speculator()
    if options.engine not in ("auto", "native") or options.device != "cpu":
        given = f"--engine {options.engine}" if options.device == "cpu" else f"--device {options.device}"
        raise InputError(f"Speculation needs the native engine on the CPU, not {given}. Leave out --draft.")
    small = open_model_file(speculation.draft)
    if small.file_bytes > file.file_bytes:
        notice(f"The draft {small.label} is larger than {file.label}, so it will hardly be used. Take a smaller one.")
    draft = _speculating(load_for_generation(small, replace(options, context=None)))
    engine = _speculating(load_for_generation(file, options))
    if difference := _difference(engine, draft):
        raise InputError(
            f"The draft {draft.label} has another vocabulary than {engine.label}: {difference}. "
            "Take a smaller model of the same family."
        )
    return engine, Speculator(draft)


def _speculating(engine: Engine) -> NativeEngine:
    if not isinstance(engine, NativeEngine) or not engine.speculates:
        raise InputError(
            f"Speculation needs the native engine on the CPU, which isn't how {engine.label} runs. Leave out --draft."
        )
    return engine


def _difference(engine: Engine, draft: Engine) -> str | None:
    if abs(engine.vocabulary - draft.vocabulary) > MOST_PADDING:
        return f"it has {draft.vocabulary:,} tokens, not {engine.vocabulary:,}"
    ours, theirs = (
        {number: token for token, number in backend.get_vocab().items()} if backend else {}
        for backend in (backend_of(engine.tokenizer), backend_of(draft.tokenizer))
    )
    number = min((number for number, token in ours.items() if theirs.get(number, token) != token), default=None)
    return None if number is None else f"its token {number} is {theirs[number]!r}, not {ours[number]!r}"
