"""What evaluation and the gate ask of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.base.cache import Cache
from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.engines.choice import require_no_kv_dtype
from woqtool.engines.interface import Engine
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.inventory import CHECKPOINT, GGUF
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.targets.float_model import FloatTarget

Shipment = tuple[Mapping[str, Path], Callable[[Path], "Target"]]


@dataclass(frozen=True)
class Engines:
    """The engines that can run one kind of target."""

    kind: str
    default: str
    names: tuple[str, ...]
    on_kernels: tuple[str, ...] = ()  # the engines that woq's runtime options apply to

    def nearest(self, options: RuntimeOptions) -> RuntimeOptions:
        """Returns the options for a baseline of this kind: those of `options` that can apply to it."""
        engine = options.engine if options.engine in self.names else "auto"
        if (self.default if engine == "auto" else engine) in self.on_kernels:
            return replace(options, engine=engine)
        return RuntimeOptions(engine=engine, threads=options.threads, context=options.context)

    def choose(self, options: RuntimeOptions, label: str) -> RuntimeOptions:
        if options.engine not in self.names:
            choices = ", ".join(self.names)
            raise InputError(f"{label} is {self.kind}, which {options.engine} can't run. Its --engine is: {choices}.")
        engine = self.default if options.engine == "auto" else options.engine
        if engine not in self.on_kernels or engine == "torch":
            require_no_kv_dtype(options, label)
        if engine not in self.on_kernels:
            if options.device != "cpu":
                raise InputError(f"{label} is {self.kind}, and won't run on woq's kernels. Leave out --device.")
            if options.compute not in ("auto", "fp32") or options.isa not in (None, "auto"):
                notice_once(f"{label} is {self.kind}, and won't run on woq's kernels: --compute and --isa don't apply.")
        return replace(options, engine=engine)


ENGINES = {
    CHECKPOINT: Engines("a woq checkpoint", "auto", ("auto", "native", "torch"), ("auto", "native", "torch")),
    GGUF: Engines("a GGUF", "llama.cpp", ("auto", "llama.cpp", "torch", "native"), ("native",)),
}


class Target(ABC):
    label: str
    engines: Engines

    @abstractmethod
    def identity(self, cache: Cache) -> object:
        """Returns a cache key that covers everything about the target that decides a score."""

    @abstractmethod
    def load(self, options: RuntimeOptions) -> Engine: ...

    @abstractmethod
    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        """Returns the tokenizer, without loading any weights."""

    @abstractmethod
    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> "FloatTarget":
        """Returns the float model to compare with: the one given, or else the one that the target names."""

    @abstractmethod
    def shipment(self) -> Shipment:
        """Returns the target's files by name, and a function that opens a folder of them on another machine."""

    def require_unchanged(self) -> None:  # noqa: B027
        """Raises an error if the target's files have changed. A change of a server's model can't be detected."""

    def verify(self) -> None:  # noqa: B027
        """Checks the tensors against their recorded checksums, if the target's identity rests on those."""

    def generation_config(self, float_model: "FloatTarget | None") -> dict[str, Any] | None:
        """Returns the sampling settings for a task that generates, unless the engine has a generation config itself."""
        return None

    def require_engine(self, options: RuntimeOptions) -> None:
        """Raises an error unless the engine that was asked for is installed and can run this target."""
        self.engines.choose(options, self.label)

    def require_reachable(self, needs: Iterable[tuple[str, str]]) -> None:  # noqa: B027
        """Raises an error if a remote target can't serve `needs`, a lazy iterable of (task, kind of request)."""
