"""What the gate, `inspect` and `diagnose` ask of a target that was made from a float model."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError
from woqtool.locations.locate import locate_source
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target

if TYPE_CHECKING:
    from woqtool.sources.source import SourceModel


@dataclass(frozen=True)
class Facts:
    digest: str  # of all that decides what it computes
    file_bytes: int | None
    bits_per_weight: float | None
    unrecorded: int  # layers in which the audit sees only large faults


class Quantized(Target):
    has_weights = True  # that woq can look at
    setting_noun = "file"  # what holds a part of its config, tokenizer or template

    @property
    def origin(self) -> Mapping[str, Any]:
        """What it records of its float model."""
        return {"imported": self.label}

    @property
    def settings(self) -> Mapping[str, Any]:
        """Those that woq made it with."""
        return {}

    @abstractmethod
    def facts(self, cache: Cache) -> Facts: ...

    @abstractmethod
    def audit(self, source: "SourceModel", options: RuntimeOptions) -> Audit: ...

    @abstractmethod
    def diagnose(self, source: "SourceModel", options: RuntimeOptions) -> Diagnosis:
        """The audit, with a ranking of the healthy layers."""

    @abstractmethod
    def error_profile(self, source: "SourceModel") -> dict[str, float]:
        """Each layer's relative distance from its source, from a sample of rows: cheap enough for every report."""

    def verify(self) -> None:
        """Where its identity rests on recorded checksums, this holds it to them."""

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> FloatTarget:
        source = FloatTarget(locate_source(Path(self.label), self.origin, model, adapter))
        self.require_source(source.label, lambda: source.model.fingerprint())
        return source

    def require_source(self, label: str, fingerprint: Callable[[], str]) -> None:
        """Only a file that woq quantized has one to compare."""
        if "imported" not in self.origin and fingerprint() != self.origin.get("fingerprint"):
            raise InputError(
                f"{label} is not the model that {self.label} was made from: its fingerprint differs. "
                f"Give the right one with --source{' and --adapter' if 'adapter' in self.origin else ''}, "
                "or quantize again."
            )
