"""The Ray actor on each node: a Worker, and the files that are sent to it, since no file system is shared."""

import logging
import os
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

import woqtool
from woqtool.base.cache import Cache
from woqtool.base.errors import Lacking, WoqError, explain
from woqtool.base.files import remove
from woqtool.base.progress import logger
from woqtool.gate.executors.worker import Worker
from woqtool.runtime import hardware, topology
from woqtool.runtime.options import RuntimeOptions

PIECE_BYTES = 1 << 25


@dataclass(frozen=True)
class Parcel:
    """A reference to a target or a file that has been sent to a node."""

    key: str
    reopen: Callable[[Path], Any]  # opens the target or file, given the folder that received it


class Node:
    def __init__(self, cpus: int) -> None:
        os.environ.setdefault("WOQ_THREADS", str(min(cpus, topology.this_machine().default_threads)))
        self._cache = Cache()
        self._worker = Worker(self._cache)
        self._incoming: Path | None = None
        self._pins = ExitStack()  # keeps the current job's files in the cache
        self._opened: dict[str, Any] = {}
        self._notices: list[str] = []
        handler = logging.Handler()
        handler.emit = lambda record: self._notices.append(record.getMessage())  # type: ignore[method-assign]
        logger.addHandler(handler)

    def run(self, name: str, *arguments: Any) -> tuple[Any, WoqError | None, list[str]]:
        """Calls the method `name`, and returns (result, error, notices), of which the result or the error is None."""
        self._notices = []
        try:
            return getattr(self, name)(*arguments), None, self._notices
        except Exception as error:
            return None, explain(error), self._notices

    @staticmethod
    def source_digest() -> str:
        """Returns a digest of woq's Python, which must be the same on every node. The compiled module may differ."""
        folder = Path(woqtool.__file__).parent
        texts = (path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.py")))
        return xxhash.xxh3_64_hexdigest("".join(texts).encode())

    def signature(self, options: RuntimeOptions, solver_device: str) -> dict[str, Any]:
        """Returns the Worker's signature. Raises Lacking for an ISA above WOQ_ISA, or for bf16 that needs emulation."""
        usable, best = hardware.usable_isas(), RuntimeOptions().resolve().isa
        if os.environ.get("WOQ_ISA") and options.isa in usable[usable.index(best) + 1 :]:
            raise Lacking(f"WOQ_ISA holds this node to {best}, below {options.isa}.")
        if options.compute == "bf16" and options.device == "cpu" and "AVX512BF16" not in hardware.features_of(best):
            raise Lacking("This CPU has no bf16 instructions. Add a node that has, or use another compute.")
        return self._worker.signature(options, solver_device)

    def has(self, parcel: Parcel) -> bool:
        return self._folder(parcel).exists()

    def receive(self, name: str, offset: int, data: bytes) -> None:
        if self._incoming is None:
            self._incoming = self._scratch("incoming")
        (self._incoming / name).parent.mkdir(exist_ok=True)
        with (self._incoming / name).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)

    def keep(self, parcel: Parcel) -> None:
        """Stores the files received so far in the cache, as `parcel`."""
        received, self._incoming = self._incoming, None
        with self._cache.entry(["parcel", parcel.key], ".work") as folder:
            if received is not None:
                remove(received) if folder.exists() else received.rename(folder)

    def work(self, method: str, *arguments: Any) -> Any:
        random.seed(0)  # for tasks that sample
        return getattr(self._worker, method)(*map(self._unpack, arguments))

    def produce(self, method: str, *arguments: Any) -> None:
        self._made = self._scratch("made")
        self.work(method, *arguments, self._made / "checkpoint")

    def send(self, offset: int) -> bytes:
        """Returns a piece of the file that `produce` wrote. Removes the file once all of it has been read."""
        with (self._made / "checkpoint").open("rb") as file:
            file.seek(offset)
            piece = file.read(PIECE_BYTES)
        if not piece:
            remove(self._made)
        return piece

    def finish(self) -> None:
        """Ends the current job and trims the cache, in which the job's files are now the most recently used."""
        self._pins.close()
        self._cache.trim()

    def _scratch(self, purpose: str) -> Path:
        folder = self._pins.enter_context(self._cache.pinned([purpose, os.getpid()], ".work"))
        remove(folder)
        folder.mkdir()
        return folder

    def _folder(self, parcel: Parcel) -> Path:
        self._pins.enter_context(self._cache.pinned(["parcel", parcel.key], ".work"))
        with self._cache.entry(["parcel", parcel.key], ".work") as folder:
            return folder

    def _unpack(self, argument: Any) -> Any:
        if not isinstance(argument, Parcel):
            return argument
        folder = self._folder(argument)
        if argument.key not in self._opened:  # Reuse one object, since the worker's caches compare by identity.
            self._opened[argument.key] = argument.reopen(folder)
        return self._opened[argument.key]
