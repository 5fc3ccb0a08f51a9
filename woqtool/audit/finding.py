"""What an audit or a diagnosis reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    layer: str  # the name of a layer, an embedded file or a GGUF's key
    stage: str  # weights, kernel, config, tokenizer, template, or runtime (a fault of the program that runs it)
    message: str
    pattern: str | None = None
    id: str | None = None  # identifies this exact change to a file or a key, for a recipe's `accept`


@dataclass(frozen=True)
class Audit:
    findings: list[Finding]
    gap: str | None = None  # why the audit could not look at everything
    # Differences from the source that no file of this format can avoid, each with an example. They fail nothing.
    notices: list[str] = field(default_factory=list, kw_only=True)
    # For a server that is compared with its file: the figures, and what could not be seen.
    deployment: dict[str, Any] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class HealthyLayer:
    layer: str
    weight_error: float  # relative to the source's size
    kl: float  # the layer's part of the file's KL, in nats a token
    share: float


@dataclass(frozen=True)
class Diagnosis(Audit):
    ranking: list[HealthyLayer] = field(default_factory=list)  # the costliest first
    runtime: dict[str, Any] = field(default_factory=dict)
