"""Says in words what the audit of a deployment has measured."""

from collections.abc import Mapping
from typing import Any

from woqtool.base.text import counted
from woqtool.evaluation.divergence import RUINOUS_KL


def describe_deployment(deployment: Mapping[str, Any]) -> list[str]:
    """Describes the JSON key `deployment`."""
    lines = [
        f"Of {counted(deployment['answers'], 'answer')}, {counted(deployment['compared'], 'token')} were compared."
    ]
    if deployment["runtime_kl"] is not None:
        lines[0] += (
            f" The server's KL from the file's decoded weights is {deployment['runtime_kl']:.2g}, and rounding "
            f"activations to 8 bits would give {deployment['rounding_kl']:.2g}."
        )
    if (loss := deployment["file_kl"]) is not None:
        lines[0] += (
            f" The file's own KL from the float model is {loss:.2g}{', which is ruinous' * (loss > RUINOUS_KL)}."
        )
    return [*lines, f"What could not be seen: {' '.join(deployment['unseen'])}"]
