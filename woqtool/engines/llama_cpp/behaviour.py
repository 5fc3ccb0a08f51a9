"""How a GGUF's vocabulary prints, stops and tokenizes: as llama.cpp reports it, or as woq derives it from the keys."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from woqtool.engines.llama_cpp.engine import LlamaCppEngine
from woqtool.storage.gguf.locate import open_file
from woqtool.storage.gguf.metadata import add_keys
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.vocabulary import Vocabulary


@dataclass(frozen=True)
class Behaviour:
    printed: list[bytes]  # the bytes that each token adds to an answer
    stops: frozenset[int]
    split: Callable[[list[str]], list[list[int]]]  # returns each text's token ids, without BOS or EOS


def worked_out(vocabulary: Vocabulary) -> Behaviour:
    tokenizer = cache(vocabulary.rebuilt)
    return Behaviour(
        vocabulary.printed(), vocabulary.stop_tokens, lambda texts: [tokenizer().encode(text, False) for text in texts]
    )


@contextmanager
def asked(file: GgufFile) -> Iterator[Behaviour]:
    """Asks llama.cpp about the file's vocabulary. Raises InputError if llama.cpp won't load it."""
    with closing(LlamaCppEngine(file, 1, vocabulary_only=True)) as engine:
        yield Behaviour(engine.call("printed"), engine.stop_tokens, partial(engine.call, "split_each"))


@contextmanager
def asked_of_keys(keys: Mapping[str, Any]) -> Iterator[Behaviour]:
    """Asks llama.cpp about a vocabulary that no file has yet."""
    with tempfile.TemporaryDirectory(prefix="woq-") as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "vocabulary.gguf"), "llama")
        add_keys(writer, keys)
        writer.add_tensor("token_embd.weight", np.zeros((1, 8), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with asked(open_file(path)) as behaviour:
            yield behaviour
