from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    layer: str  # or an embedded file, or a key of a GGUF
    stage: str  # weights, kernel, config, tokenizer, template, or runtime for another program's
    message: str
    pattern: str | None = None
    id: str | None = None  # of a changed file: a recipe's `accept` names this very change by it


@dataclass(frozen=True)
class Audit:
    findings: list[Finding]
    gap: str | None = None  # why it could not look at everything
    # Differences from the source that no file of this format can avoid, each with an example. They fail nothing.
    notices: list[str] = field(default_factory=list, kw_only=True)


@dataclass(frozen=True)
class HealthyLayer:
    layer: str
    weight_error: float  # relative to the source's size
    kl: float  # in nats a token: its share of the file's
    share: float


@dataclass(frozen=True)
class Diagnosis(Audit):
    ranking: list[HealthyLayer] = field(default_factory=list)  # the costliest first
    runtime: dict[str, Any] = field(default_factory=dict)
