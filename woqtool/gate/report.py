"""What a run found. `report.json` is this, as it stands."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the public API imports this file, and those are slow to import
    from woqtool.evaluation.paired import Comparison
    from woqtool.gate.checks import Check


@dataclass
class VariantReport:
    name: str
    settings: dict[str, Any]
    command: str | None  # makes this variant's checkpoint again
    status: str = "passed"  # or failed, skipped, error
    reason: str | None = None  # why it was skipped, or the error
    exit_code: int = 0
    checkpoint: str | None = None  # a digest of its tensors
    file_bytes: int | None = None
    bits_per_weight: float | None = None
    runtime: dict[str, Any] = field(default_factory=dict)
    nodes: list[str] = field(default_factory=list)  # those of a cluster that scored it
    results: dict[str, dict[str, float | None]] = field(default_factory=dict)
    comparisons: dict[str, "Comparison"] = field(default_factory=dict)  # with the baseline, by metric
    checks: list["Check"] = field(default_factory=list)
    layer_errors: dict[str, float] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)
    ranking: list[dict[str, Any]] = field(default_factory=list)
    diagnosis: str | None = None  # the findings in a sentence

    @property
    def passed(self) -> bool:
        return self.status == "passed"


@dataclass
class RunReport:
    recipe: str
    model: str | None
    build: str
    baseline: dict[str, Any]  # its name, and results by task
    passages: dict[str, int]
    variants: list[VariantReport]
    lock_written: bool = False

    @property
    def exit_code(self) -> int:
        """A failed check outranks a variant that could not run. A run that checked nothing is no pass."""
        codes = {variant.exit_code for variant in self.variants}
        if 1 in codes:
            return 1
        checked = self.lock_written or any(variant.checks for variant in self.variants)
        return max(codes) or (0 if checked else 3)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def verdict(self) -> str:
        statuses = [variant.status for variant in self.variants]
        words = {"passed": "passed", "failed": "failed", "error": "could not run", "skipped": "skipped"}
        counts = ", ".join(f"{statuses.count(status)} {word}" for status, word in words.items() if status in statuses)
        if self.exit_code == 3 and "error" not in statuses:
            counts += "; no check ran"
        return f"{'PASSED' if self.passed else 'FAILED'}: {counts}"

    def to_dict(self) -> dict[str, Any]:
        variants = [{"name": variant.name, "passed": variant.passed} | asdict(variant) for variant in self.variants]
        return {"passed": self.passed, "exit_code": self.exit_code} | asdict(self) | {"variants": variants}
