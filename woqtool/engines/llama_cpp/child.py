"""llama.cpp, through llama-cpp-python's bindings. This runs as a program of its own, and imports nothing of woq's.

llama.cpp aborts the process on a file that it rejects, and its threads would contend with torch's.
Calls and their results are pickled, on standard input and output.
"""

import ctypes
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

BATCH = 512  # tokens in one pass, as in llama-server and llama-perplexity
BLOCK_OUTPUT = b"l_out-"


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Returns a C function of ggml's that the bindings lack, given the types of its result and arguments."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


class Model:
    def __init__(self, path: str, threads: int, vocabulary_only: bool) -> None:
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers, options.vocab_only = 0, vocabulary_only
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), options)
        if not self._model:
            sys.exit(1)
        self._threads = threads
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._size = llama_cpp.llama_vocab_n_tokens(self._vocabulary)
        self._batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self._context: Any = None
        self._cached: list[int] = []  # the tokens in the context's KV cache

    def facts(self) -> dict[str, Any]:
        return {
            "version": llama_cpp.llama_version().decode(),
            "vocabulary": self._size,
            "context": llama_cpp.llama_model_n_ctx_train(self._model),
            "stops": [token for token in range(self._size) if llama_cpp.llama_vocab_is_eog(self._vocabulary, token)],
        }

    def split(self, text: str, add_special_tokens: bool) -> list[int]:
        data = text.encode(errors="replace")
        out = (llama_cpp.llama_token * (3 * len(data) + 16))()
        count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), out, len(out), add_special_tokens, True)
        return out[:count]

    def split_each(self, texts: list[str]) -> list[list[int]]:
        return [self.split(text, False) for text in texts]

    def join(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """Decodes the tokens piece by piece, as llama-server does."""
        return b"".join(self._pieces(tokens, not skip_special_tokens)).decode(errors="replace")

    def printed(self) -> list[bytes]:
        """Returns the bytes that each token adds to an answer."""
        return list(self._pieces(range(self._size), False))

    def logits(self, tokens: list[int], count: int, final_length: int = 0) -> NDArray[np.float32]:
        """Returns the logits at the last `count` positions. The prefix that the KV cache holds is not run again. The
        cache is sized for a sequence's `final_length` if that is known, and otherwise doubles as needed."""
        if self._context is None or max(len(tokens), final_length) > llama_cpp.llama_n_ctx(self._context):
            self._open(max(BATCH, final_length or 2 ** len(tokens).bit_length()))
        first = len(tokens) - count
        pairs = zip(self._cached, tokens[:first], strict=False)
        kept = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        memory = llama_cpp.llama_get_memory(self._context)
        if not llama_cpp.llama_memory_seq_rm(memory, 0, kept, -1):  # A recurrent state can't be rewound.
            kept = 0
            llama_cpp.llama_memory_clear(memory, True)
        self._cached = tokens
        return np.concatenate(list(self._decode(tokens, kept, first)))

    def trace(self, tokens: list[int], singly: int) -> tuple[list[NDArray[np.float32]], NDArray[np.float32]]:
        """Returns each block's output, and the logits. The last `singly` tokens go one at a time, as in decoding."""
        name_of = ggml("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)
        size_of = ggml("ggml_nelements", ctypes.c_int64, ctypes.c_void_p)
        copy = ggml("ggml_backend_tensor_get", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        outputs: dict[bytes, list[NDArray[np.float32]]] = {}

        def watch(tensor: int, asks: bool, _: Any) -> bool:
            name = name_of(tensor)
            if asks:
                return name.startswith(BLOCK_OUTPUT) and name.removeprefix(BLOCK_OUTPUT).isdigit()
            outputs.setdefault(name, []).append(values := np.empty(size_of(tensor), np.float32))
            copy(tensor, values.ctypes.data, 0, values.nbytes)
            return True

        self._open(BATCH, callback := llama_cpp.ggml_backend_sched_eval_callback(watch))
        start = len(tokens) - singly
        logits = [self.logits(tokens[:start], start), *(self.logits(tokens[: start + 1 + i], 1) for i in range(singly))]
        self._open(BATCH)
        del callback
        return [np.concatenate(parts).reshape(len(tokens), -1) for parts in outputs.values()], np.concatenate(logits)

    def _pieces(self, tokens: Iterable[int], with_special: bool) -> Iterator[bytes]:
        buffer = ctypes.create_string_buffer(1 << 16)
        for token in tokens:
            count = llama_cpp.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, with_special)
            yield ctypes.string_at(buffer, max(count, 0))

    def _open(self, length: int, callback: Any = None) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = length, BATCH, BATCH
        options.n_threads = options.n_threads_batch = self._threads
        options.op_offload = False
        if callback:
            options.cb_eval = callback
        self._context, self._cached = llama_cpp.llama_init_from_model(self._model, options), []
        if not self._context:
            sys.exit(1)

    def _decode(self, tokens: list[int], kept: int, first: int) -> Iterator[NDArray[np.float32]]:
        """Feeds the tokens from position `kept` on, and yields the logits from position `first` on."""
        batch = self._batch
        for start in range(kept, len(tokens), BATCH):
            positions = range(start, min(start + BATCH, len(tokens)))
            batch.n_tokens = len(positions)
            for row, position in enumerate(positions):
                batch.token[row], batch.pos[row], batch.logits[row] = tokens[position], position, position >= first
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            if llama_cpp.llama_decode(self._context, batch):
                sys.exit(1)
            if (rows := positions.stop - max(start, first)) > 0:
                yield np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self._size)).copy()


def main() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever llama.cpp prints goes to the log.
    model = Model(*pickle.load(sys.stdin.buffer))
    while True:  # This ends when the process is killed, or its input closes.
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(model, method)(*arguments), results, pickle.HIGHEST_PROTOCOL)
        results.flush()


if __name__ == "__main__":
    main()
