"""Describes a KL divergence in words. The steps come from the measurements in docs/measurements.md."""

import math
from collections.abc import Mapping
from typing import Any

RUINOUS_KL = 1.5  # past this, the gate fails a variant unless the recipe allows it
# Each step's upper bound on the KL, for plain text. Larger models often lose less at the same bit width.
SCALE = (
    (0.02, "negligible, as at 8 bits"),
    (0.1, "small, as in a small model calibrated at 4 bits"),
    (0.35, "noticeable, as in a small model rounded to 4 bits or calibrated at 3"),
    (RUINOUS_KL, "severe, as in a small model rounded to 3 bits or calibrated at 2"),
    (math.inf, "ruinous, as in a small model rounded to 2 bits"),
)


def describe_kl(task: str, scores: Mapping[str, float | None], runtime: Mapping[str, Any]) -> str:
    kl, top1 = scores["kl"], scores["top1"]
    if kl is None or top1 is None or not math.isfinite(kl):
        return f"On {task} the model's output is not a number."
    if top := runtime.get("top_logprobs"):
        size = f"the KL is at least {kl:.2g}. That is a lower bound, since the server gives only its top {top} tokens"
    else:
        size = f"a KL of {kl:.2g} is {next(words for most, words in SCALE if kl <= most)}"
    return f"On {task} {size}. It picks another next token than the float model {1 - top1:.0%} of the time."
