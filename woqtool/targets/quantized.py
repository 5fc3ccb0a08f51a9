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
    from woqtool.formats.ollama.modelfile import Modelfile
    from woqtool.sources.source import SourceModel


@dataclass(frozen=True)
class Facts:
    digest: str  # a hash of all that decides what the model computes
    file_bytes: int | None
    bits_per_weight: float | None
    unrecorded: int  # layers in which the audit sees only large faults


class Quantized(Target):
    has_weights = True  # whether woq can look at its weights
    setting_noun = "file"  # the word for whatever holds a part of its config, tokenizer or template

    @property
    def origin(self) -> Mapping[str, Any]:
        """The target's record of its float model."""
        return {"imported": self.label}

    @property
    def settings(self) -> Mapping[str, Any]:
        """The settings that woq made the target with."""
        return {}

    @abstractmethod
    def facts(self, cache: Cache) -> Facts: ...

    @abstractmethod
    def audit(self, source: "SourceModel", options: RuntimeOptions) -> Audit: ...

    @abstractmethod
    def diagnose(self, source: "SourceModel", options: RuntimeOptions) -> Diagnosis:
        """Returns the audit, with a ranking of the healthy layers."""

    @abstractmethod
    def error_profile(self, source: "SourceModel") -> dict[str, float]:
        """Returns each layer's relative error in a sample of rows, which is cheap enough for every report."""

    def inspect(self, verify: bool) -> dict[str, Any]:
        """Returns what `woq inspect` reports. With `verify`, that includes the names of the "damaged" tensors."""
        raise NotImplementedError(f"{self.label} has no weights that woq can look at")

    @property
    def part_count(self) -> int:
        return 1

    def modelfile(self, names: list[str], model: FloatTarget, options: RuntimeOptions) -> "Modelfile":
        """Returns Ollama's Modelfile for this target, when it is shipped in files of these names."""
        raise NotImplementedError(f"Ollama can't run {self.label}")

    def verify(self) -> None:
        """Checks the tensors against their recorded checksums, if the target's identity rests on those."""

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> FloatTarget:
        source = FloatTarget(locate_source(Path(self.label), self.origin, model, adapter))
        self.require_source(source.label, lambda: source.model.fingerprint())
        return source

    def require_source(self, label: str, fingerprint: Callable[[], str]) -> None:
        """Raises InputError if the float model's fingerprint isn't the one that woq recorded, if it recorded one."""
        if "imported" not in self.origin and fingerprint() != self.origin.get("fingerprint"):
            raise InputError(
                f"{label} is not the model that {self.label} was made from: its fingerprint differs. "
                f"Give the right one with --source{' and --adapter' if 'adapter' in self.origin else ''}, "
                "or quantize again."
            )
