"""What the gate, `inspect` and `diagnose` ask of a target that was made from a float model."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.errors import InputError
from woqtool.locations.locate import locate_source
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.inventory import FileFormat
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target

if TYPE_CHECKING:  # torch is slow to import.
    from woqtool.audit.deployment.served_file import ServedFile


@dataclass(frozen=True)
class Facts:
    digest: str  # a hash of all that decides what the model computes
    file_bytes: int | None
    bits_per_weight: float | None
    unrecorded: int  # the number of layers in which the audit sees only large faults


class Quantized(Target):
    has_weights = True  # whether woq can look at its weights
    setting_noun = "file"  # what messages call the place of a setting: an embedded "file", or a GGUF's "key"
    settings: Mapping[str, Any] = {}  # the settings that woq made the target with

    @property
    def origin(self) -> Mapping[str, Any]:
        """The target's record of its float model."""
        return {"imported": self.label}

    @property
    def format(self) -> FileFormat | None:
        """The target's format, or None unless `woq quantize` writes that format with the target's settings."""
        return None

    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    def audit(self, source: SourceModel, options: RuntimeOptions) -> Audit: ...

    def diagnose(self, source: SourceModel, options: RuntimeOptions) -> Diagnosis:
        """Returns the audit, with a ranking of the healthy layers where woq can read them."""
        return Diagnosis(**vars(self.audit(source, options)), runtime={"engine": options.engine})

    def as_served(self) -> "ServedFile":
        """Returns the target as the yardstick for a server. Raises Unsupported if woq can't decode it."""
        raise InputError(
            f"A server is compared with a GGUF or a checkpoint. Make one of {self.label} with `woq import`."
        )

    def error_profile(self, source: SourceModel) -> dict[str, float]:
        """Returns each layer's relative error in a sample of rows, which is cheap enough for every report."""
        return {}

    def inspect(self, verify: bool) -> dict[str, Any]:
        """Returns what `woq inspect` reports. With `verify`, that includes the names of the "damaged" tensors."""
        raise NotImplementedError(f"{self.label} has no weights that woq can look at")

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
