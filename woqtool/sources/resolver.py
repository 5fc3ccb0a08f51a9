"""Has transformers resolve a config and a tokenizer in a child process, from which torch is hidden.

Importing torch takes longer than rounding a billion weights. transformers' config classes import torch whenever it is
installed, and a transformers that was imported without torch can never build a model, so this needs its own process.
The child takes a second to start and milliseconds to answer, so it is kept for the next model.
"""

import atexit
import functools
import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from woqtool.base.errors import Unsupported
from woqtool.locations.model_files import CONFIG
from woqtool.sources.assets import Assets

# The child holds about 80 MB, and keeps whatever a real tokenizer took. These two limits give that memory back.
IDLE_SECONDS = 60
LARGE_REQUEST_BYTES = 1_000_000

_lock = threading.Lock()


class ChildAssets(Assets):
    """Assets whose `class_name`, `resolved_config` and `embedded()` import neither torch nor transformers here.

    Raises Unsupported if transformers refuses the config, or needs torch for it. `Assets` then says why."""

    def __init__(self, files: Mapping[str, bytes], label: str) -> None:
        self.files = files
        self.label = label
        self.class_name, self.resolved_config = _ask({CONFIG: files[CONFIG]}, "class_name", "resolved_config")

    def note_fp32(self) -> None:
        """Sets `dtype` as building the model would. It has no effect but on a checkpoint's digest, which locks hold."""
        self.resolved_config["dtype"] = "float32"

    @functools.cached_property
    def resolved_tokenizer(self) -> bytes | None:
        try:
            return _ask(self.files, "resolved_tokenizer")[0]
        except Unsupported:
            return super().resolved_tokenizer


def _ask(files: Mapping[str, bytes], *attributes: str) -> list[Any]:
    """Returns these attributes of the Assets that the child makes of `files`. Raises Unsupported if it can't."""
    with _lock:
        if _child().poll() is not None:  # The child has ended, or belongs to the process that this one forked from.
            _stop(_child())
        child, is_reusable = _child(), False
        assert child.stdin and child.stdout
        try:
            pickle.dump((dict(files), attributes), child.stdin)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
            is_reusable = sum(map(len, files.values())) < LARGE_REQUEST_BYTES
        except (OSError, EOFError, pickle.UnpicklingError):
            answer = None
        finally:  # An interrupted request would leave its answer in the pipe.
            if not is_reusable:
                _stop(child)
    if answer is None:
        raise Unsupported("files that transformers refuses, or needs torch for")
    return answer


@functools.cache
def _child() -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", __name__]  # -P keeps the current folder's files from being imported.
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    atexit.register(_stop, child)
    return child


def _stop(child: "subprocess.Popen[bytes]") -> None:
    _child.cache_clear()
    with suppress(OSError), child:  # Leaving the block closes the pipes, and waits for the child.
        child.kill()


def _serve() -> None:
    """Answers the parent's requests, each with a list of attributes or with None, until none has come for a while."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    gc.set_threshold(1_000_000)  # Imports make many objects and little garbage.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not mix with the answers.
    while True:
        timer = threading.Timer(IDLE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
        files, attributes = pickle.load(sys.stdin.buffer)  # Its EOFError ends the child if the parent is killed.
        timer.cancel()
        try:
            assets = Assets(files, "")
            answer = [getattr(assets, name) for name in attributes]
        except Exception:
            answer = None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
