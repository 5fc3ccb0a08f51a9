"""The engine that is llama.cpp itself, on the CPU and with its own defaults."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import weakref
from collections import abc
from contextlib import suppress
from functools import partial
from importlib import util
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, MachineError, WoqError
from woqtool.base.files import file_digest
from woqtool.engines.interface import RUNTIME_KEYS, Decoding, HostScoring, OutsideEngine, spans
from woqtool.engines.scheduler import Backend, Limits, Segment, Sequence, generate
from woqtool.runtime.versions import require_llama_cpp
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.vocabulary import GgufTokenizer, Vocabulary
from woqtool.tokenization.interface import Tokens, require_known

CHILD = Path(__file__).with_name("child.py")
COMPLAINT = re.compile(r"error|failed|GGML_ASSERT|invalid|unknown", re.IGNORECASE)
ROUTINE = re.compile(r".*: - |print_info|load:")  # These lines of the log only describe the model.


def library_signature() -> list[str]:
    """Returns the bindings' version and the libraries' digests, since a library can be rebuilt or replaced."""
    version, package = require_llama_cpp(), util.find_spec("llama_cpp")
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(str(package and package.origin)).parent / "lib")
    libraries = {path.resolve() for path in folder.iterdir() if re.match(r"(lib)?(ggml|llama\.)", path.name)}
    return [version, *map(file_digest, sorted(libraries))]


class LlamaCppEngine(OutsideEngine, Backend, HostScoring):
    def __init__(self, file: GgufFile, threads: int, vocabulary_only: bool = False) -> None:
        bindings = require_llama_cpp()
        self._file, self.label = file, file.label
        self._vocabulary = Vocabulary(file)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self.close = weakref.finalize(self, _stop, self._process, self._log)
        self._is_loaded = False
        self._send((str(next(iter(file.paths().values()))), threads, vocabulary_only))
        facts = self.call("facts")
        self._is_loaded = True
        self.vocabulary, self.max_context = facts["vocabulary"], facts["context"] or None
        self.stop_tokens = frozenset(facts["stops"])
        version = f"llama.cpp {facts['version']}, {bindings}"
        known = {"engine": "llama.cpp", "engine_version": version, "device": "cpu", "threads": threads}
        self.runtime: dict[str, Any] = dict.fromkeys(RUNTIME_KEYS) | known

    @property
    def tokenizer(self) -> GgufTokenizer:
        return GgufTokenizer(self._vocabulary, partial(self.call, "split"), partial(self.call, "join"))

    def logits(self, hidden: NDArray[Any]) -> NDArray[np.float32]:
        return np.concatenate(
            [self.call("logits", list(x[: rows.stop]), len(rows), len(x)) for x, rows in spans(hidden)]
        )

    def generate(self, prompts: abc.Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        require_known(max(map(max, prompts)), self.vocabulary, self.label)
        return generate(self, prompts, decoding, {}, Limits(sequences=1))  # The child process has one KV cache.

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[list[int]]:
        """Sends each sequence whole, since the child process finds for itself how much of it is in the KV cache."""
        return [[sequence.choose(self.call("logits", sequence.tokens, 1)[0])] for sequence in sequences]

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of child.py's `Model`."""
        self._send((method, arguments))
        try:
            result = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._failure() from None
        self._file.require_unchanged()  # llama.cpp maps the file, so a change could have reached the result.
        return result

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # `call` reports the failure when no answer comes.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _failure(self) -> WoqError:
        code = self._process.wait()
        self._file.require_unchanged()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        complaints = [line for line in lines if COMPLAINT.search(line) and not ROUTINE.match(line)]
        cause = (complaints or [f"it ended with the status {code}"])[0][:300].rstrip(".")
        if self._is_loaded or code == -9 or any(line.startswith("Traceback") for line in lines):
            return MachineError(f"llama.cpp failed on {self.label}: {cause}. Check the memory, and `woq diagnose`.")
        return InputError(
            f"llama.cpp can't load {self.label}: {cause}. Look at it with `woq diagnose`, or upgrade llama-cpp-python."
        )


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), log, process:  # Leaving the block closes the pipes and waits.
        pass
