from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    layer: str  # or an embedded file
    stage: str  # weights, kernel, config, tokenizer or template
    message: str
    pattern: str | None = None
    id: str | None = None  # of a changed file: a recipe's `accept` names this very change by it
