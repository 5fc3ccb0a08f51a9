"""What evaluation and the gate ask of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from woqtool.base.cache import Cache
from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.engines.choice import require_no_kv_dtype
from woqtool.engines.interface import Engine
from woqtool.runtime.options import RuntimeOptions
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.targets.float_model import FloatTarget

Shipment = tuple[Mapping[str, Path], Callable[[Path], "Target"]]


@dataclass(frozen=True)
class Engines:
    """Those that can run one kind of target."""

    kind: str
    default: str
    on_kernels: tuple[str, ...]  # which woq's runtime options apply to
    others: tuple[str, ...]

    def __contains__(self, name: str) -> bool:
        return name in ("auto", *self.on_kernels, *self.others)

    def nearest(self, options: RuntimeOptions) -> RuntimeOptions:
        """For a baseline, which takes those of the model's options that it can."""
        engine = options.engine if options.engine in self else "auto"
        if (self.default if engine == "auto" else engine) in self.on_kernels:
            return replace(options, engine=engine)
        return RuntimeOptions(engine=engine, threads=options.threads, context=options.context)

    def choose(self, options: RuntimeOptions, label: str) -> RuntimeOptions:
        if options.engine not in self:
            choices = ", ".join(dict.fromkeys(("auto", *self.on_kernels, *self.others)))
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


CHECKPOINT_ENGINES = Engines("a woq checkpoint", "auto", ("auto", "native", "torch"), ())
GGUF_ENGINES = Engines("a GGUF", "llama.cpp", (), ("llama.cpp", "torch"))


class Target(ABC):
    label: str
    engines: Engines

    @abstractmethod
    def identity(self, cache: Cache) -> object:
        """For the cache: all about it that decides a score."""

    @abstractmethod
    def load(self, options: RuntimeOptions) -> Engine: ...

    @abstractmethod
    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        """Without loading any weights."""

    @abstractmethod
    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> "FloatTarget":
        """The float model that it is compared with: the one given, or else the one that it names."""

    @abstractmethod
    def shipment(self) -> Shipment:
        """Its files by name, and what opens it again on another machine from a folder of them."""

    @abstractmethod
    def require_unchanged(self) -> None: ...

    def require_engine(self, options: RuntimeOptions) -> None:
        """That the one asked for can run it, and is installed."""
        self.engines.choose(options, self.label)

    def require_reachable(self, needs: Iterable[tuple[str, str]]) -> None:  # noqa: B027
        """If it is elsewhere. `needs` has each task with each of its kinds of request, and is slow to go through."""
