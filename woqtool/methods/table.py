"""The table of methods. A new method is a row here, and a module with a `solve(jobs)` like gptq's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from woqtool.quant.grid import Weight

# For each solved layer, a function that loads its weight. The other layers get plain rounding.
Solution = Mapping[str, Callable[[], Weight]]


@dataclass(frozen=True)
class Method:
    summary: str
    module: str | None = None  # the module with `solve`, imported on use; None for plain rounding, which needs no text
    learns: bool = False  # whether it uses gradient descent, over the whole model or by block
    is_quick: bool = False  # whether it is a shortened gptq, on the text that ships with woq


METHODS = {
    "rtn": Method("rounds each weight to the nearest code"),
    "quick": Method("solves each layer on a little text of woq's own", "woqtool.methods.gptq.solve", is_quick=True),
    "gptq": Method("solves each layer on calibration text", "woqtool.methods.gptq.solve"),
    "tuned": Method("goes on to learn from the float model", "woqtool.methods.tuned.solve", learns=True),
}
