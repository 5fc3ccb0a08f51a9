"""The base of each format's audit: the comparison of its weights with the source, the diagnosis and the error profile.

An audit needs no threshold or score. Each format adds its own stages, and its own rules for a tensor's verdict.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.audit.ranking import Ranking
from woqtool.base.progress import progress
from woqtool.engines.interface import Engine
from woqtool.engines.torch.loading import use_threads
from woqtool.quant.distance import Distance
from woqtool.quant.grid import Floats, Rows
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel

TENSOR_OVERHEAD = 300_000  # the fixed cost of a tensor's check, in weights: a rough measurement for progress bars


class Piece(NamedTuple):
    """Some rows of one module, from the source and from the file, both in the order that the file stores."""

    module: str
    rows: Rows
    source: Floats
    stored: Floats


class TensorCheck(ABC):
    """Compares one of a file's tensors with the source."""

    name: str  # the tensor's name in the file
    size: int
    modules: Sequence[str]  # the source's quantizable modules that it holds as codes
    distance: Distance

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def add(self, piece: Piece) -> Floats:
        """Adds a piece to the distance. Returns its error, with the columns in the source's order."""

    def sample(self) -> Piece:
        """Returns the first rows, which are enough for a rough distance."""
        return next(self.pieces())


Check = TypeVar("Check", bound=TensorCheck)


class Auditor(ABC):
    def __init__(self, source: SourceModel, options: RuntimeOptions) -> None:
        self.source, self.options = source, options
        self.ranking: Ranking | None = None  # Only a diagnosis has one.

    def audit(self) -> Audit:
        use_threads(self.options.resolve().threads)
        with np.errstate(all="ignore"):
            return self._stages()

    def diagnose(self, load: Callable[[], Engine]) -> Diagnosis:
        """Runs the audit on real activations, and ranks the healthy layers. A file with findings is never loaded."""
        use_threads(self.options.resolve().threads)
        self.ranking = Ranking(self.source)
        audit = self.audit()
        engine = None if audit.findings else load()
        layers = self.ranking.layers(engine, self.options)
        return Diagnosis(audit.findings, audit.gap, layers, self._runtime_facts(engine), notices=audit.notices)

    def error_profile(self) -> dict[str, float]:
        """Returns each layer's relative error in a sample of rows, with the source's names and in its order."""
        errors = {}
        with np.errstate(all="ignore"):
            for check in (check for check in self._tensors() if check.modules):
                check.add(check.sample())
                errors[check.modules[0]] = check.distance.relative
        return {name: errors[name] for name in self.source.structure.sites if name in errors}

    def _with_progress(self, checks: Sequence[Check]) -> Iterator[Check]:
        with progress("Auditing", sum(check.size + TENSOR_OVERHEAD for check in checks)) as advance:
            for check in checks:
                yield check
                advance(check.size + TENSOR_OVERHEAD)

    def _compare(self, check: TensorCheck, observe: Callable[[Piece], None] = lambda _: None) -> None:
        """Adds every piece of a tensor to its check. `observe` sees each piece too, so that none is decoded twice."""
        for piece in check.pieces():
            error = check.add(piece)
            observe(piece)
            if self.ranking and check.modules:
                self.ranking.add(piece.module, piece.rows, error)

    def _note_healthy(self, check: TensorCheck) -> None:
        if self.ranking and check.modules:
            self.ranking.keep(check.modules, check.name, check.distance.relative)

    @abstractmethod
    def _tensors(self) -> Sequence[TensorCheck]:
        """Returns a check for each tensor that can be compared. None of them has read anything yet."""

    @abstractmethod
    def _stages(self) -> Audit: ...

    @abstractmethod
    def _runtime_facts(self, engine: Engine | None) -> dict[str, Any]: ...
