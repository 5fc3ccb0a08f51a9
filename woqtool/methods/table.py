"""Every method. A new one is a row here, and a module with a `solve(job)` like gptq's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    summary: str
    module: str | None = None  # imported when it is used. Plain rounding has none, since it needs no text
    learns: bool = False  # by gradient, over the whole model or by block


METHODS = {
    "rtn": Method("rounds each weight to the nearest code"),
    "gptq": Method("solves each layer on calibration text", "woqtool.methods.gptq.solve"),
    "tuned": Method("goes on to learn from the float model", "woqtool.methods.tuned.solve", learns=True),
}
