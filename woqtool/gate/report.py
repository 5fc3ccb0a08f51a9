"""The results of a run. `report.json` is these classes, field for field."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import explain

if TYPE_CHECKING:  # These modules are slow to import, and the public API imports this file.
    from woqtool.evaluation.paired import Comparison
    from woqtool.gate.checks import Check

REFERENCE = "reference"
SHIP, DO_NOT_SHIP, CANNOT_TELL = "Ship", "Don't ship", "Can't tell"


def context_of(context: int | dict[str, int] | None, task: str | None) -> int | None:
    return context.get(task or "") if isinstance(context, dict) else context


@dataclass
class VariantReport:
    name: str
    settings: dict[str, Any]
    command: str | None  # the command that makes this variant's checkpoint again
    status: str = "passed"  # or failed, undecided, skipped, error. A reference is skipped or "reference"
    reason: str | None = None  # why it was skipped, or the error
    exit_code: int = 0
    checkpoint: str | None = None  # a digest of its tensors
    file_bytes: int | None = None
    bits_per_weight: float | None = None
    runtime: dict[str, Any] = field(default_factory=dict)
    nodes: list[str] = field(default_factory=list)  # the cluster's nodes that scored this variant
    results: dict[str, dict[str, float | None]] = field(default_factory=dict)
    comparisons: dict[str, "Comparison"] = field(default_factory=dict)  # with the baseline, by metric
    checks: list["Check"] = field(default_factory=list)
    layer_errors: dict[str, float] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)
    ranking: list[dict[str, Any]] = field(default_factory=list)
    diagnosis: str | None = None  # the findings in a sentence
    audited: bool = False  # False without the float model, which the audit needs
    audit_gap: str | None = None  # why the audit could not check everything
    has_weights: bool = True  # False for a server, which is audited only against a file that it `serves`
    shipped: str | None = None  # the file that `ship` wrote
    unrecorded_layers: int = 0  # calibrated or imported layers with no recorded error for the audit to compare with
    accepted: list[dict[str, Any]] = field(default_factory=list)  # findings that the recipe accepts
    changed: list[str] | None = None  # what differs from the lock's digests: "checkpoint" or "logits"
    moved: list[dict[str, Any]] = field(default_factory=list)  # the passages that lost most against the baseline
    answers: list[dict[str, Any]] = field(default_factory=list)  # some answers that differ from the baseline's
    tested: dict[str, dict[str, Any]] = field(default_factory=dict)  # by task: the data behind `results`
    notices: list[str] = field(default_factory=list)  # differences from the source that the format forces
    held: bool = False  # whether a gate or a lock limits its loss of accuracy
    unheld: str | None = None  # why it can't pass, if it needs a gate or a lock and has neither
    allowed_ruin: dict[str, float] = field(default_factory=dict)  # by metric: ruinous scores that a gate allows
    serves: str | None = None  # for a server, the variant or the file that it is said to run
    deployment: dict[str, Any] | None = None  # what the comparison of a server with that file has measured
    kl_by_depth: list[dict[str, Any]] | None = None  # from long_fidelity
    float_rates: dict[str, float | None] | None = None  # the float model's own scores on chat_health
    reference: bool = False  # whether it is only scored for comparison
    unmeasured: dict[str, str] = field(default_factory=dict)  # by TASK.METRIC, why a result is None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def verdict(self) -> str:
        return self.status

    @property
    def why_unaudited(self) -> str | None:
        """Returns why the audit is missing or incomplete, or None. A server has no weights, so it needs no audit."""
        is_missing = self.has_weights and not self.audited
        return self.audit_gap or ("The audit needs the float model: name it with `model`." if is_missing else None)

    def record_error(self, error: Exception) -> None:
        explained = explain(error)
        self.reason = str(explained)
        self.status, self.exit_code = ("skipped", 0) if self.reference else ("error", explained.exit_code)


@dataclass(frozen=True)
class Summary:
    decision: str
    why: list[str]
    next: str | None  # a command to try


@dataclass
class RunReport:
    recipe: str
    model: str | None
    build: str
    baseline: dict[str, Any]  # the baseline's "name", and its "results" by task
    passages: dict[str, int]
    variants: list[VariantReport]
    lock_written: bool = False
    summary: Summary | None = None
    context: int | dict[str, int] | None = None  # the context length that the recipe asks for, for all tasks or each

    def context_of(self, task: str) -> int | None:
        return context_of(self.context, task)

    @property
    def tested(self) -> dict[str, dict[str, Any]]:
        """Returns the least data that any variant scored in each task. Variants may tokenize or answer differently."""
        least: dict[str, dict[str, Any]] = {}
        for variant in self.variants:
            for task, own in variant.tested.items():
                known = least.get(task, own)
                least[task] = own | {key: min(own[key], known[key]) for key in ("passages", "tokens", "longest")}
        return least

    @property
    def exit_code(self) -> int:
        """The run's exit code. A failed check outranks an error, and a run that checked nothing does not pass."""
        codes = {variant.exit_code for variant in self.variants}
        if 1 in codes:
            return 1
        checked = self.lock_written or any(variant.checks for variant in self.variants)
        return max(codes) or (0 if checked else 3)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0 and all(variant.status != "undecided" for variant in self.variants)

    @property
    def outcome(self) -> str:
        verdicts = {variant.verdict for variant in self.variants}
        if "undecided" in verdicts and not verdicts & {"failed", "error"}:
            return "undecided"
        return "passed" if self.passed else "failed"

    @property
    def verdict(self) -> str:
        statuses = [variant.verdict for variant in self.variants]
        words = {status: status for status in ("passed", "failed", "undecided", "skipped")} | {"error": "could not run"}
        words[REFERENCE] = "for reference"
        counts = ", ".join(f"{statuses.count(status)} {word}" for status, word in words.items() if status in statuses)
        if self.exit_code == 3 and "error" not in statuses:
            counts += "; no check ran"
        elif self.passed and not any(variant.held for variant in self.variants):
            counts += "; nothing held the accuracy"
        return f"{self.outcome.upper()}: {counts}"

    @property
    def tone(self) -> str:
        """Returns the status that colours the headline. A run that only writes a lock passes, but looks undecided."""
        is_unsure = self.summary is not None and self.summary.decision == CANNOT_TELL
        return "undecided" if self.passed and is_unsure else self.outcome

    def to_dict(self) -> dict[str, Any]:
        variants = [{"name": v.name, "passed": v.passed, "verdict": v.verdict} | asdict(v) for v in self.variants]
        head = {"passed": self.passed, "verdict": self.outcome, "exit_code": self.exit_code}
        return head | asdict(self) | {"tested": self.tested, "variants": variants}
