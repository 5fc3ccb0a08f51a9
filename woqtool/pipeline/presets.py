"""`--for`: defaults that another runtime stores exactly and runs fast, and checks for settings that conflict."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.formats import vllm
from woqtool.formats.fit import Fit
from woqtool.formats.table import FORMATS
from woqtool.storage.checkpoint.contents import Contents, is_expert
from woqtool.storage.checkpoint.format import EXPERTS, fused_family


def _vllm_limits(contents: Contents, fit: Fit, chooses_widths: bool) -> None:
    linears = contents.linears
    if chooses_widths and any(map(is_expert, linears)):
        fit.problems.append("The export has one width for all experts. Use --bits in place of --target-bits.")
    if refusal := vllm.group_refusal(linears):
        fit.problems.append(f"{refusal} Or leave out --for: transformers loads it as it is.")
    if experts := [name for name in contents.skipped if EXPERTS in name]:
        fit.problems.append(f"It expects packed experts, and {experts[0]} is skipped. Narrow --skip.")
    families = defaultdict(list)
    for layer in linears:
        families[fused_family(layer.name)].append(layer)
    for name in contents.skipped:
        fit.refuse(families[fused_family(name)], f"It fuses {name} with a packed layer", "Skip both, or neither.")


def _gguf_limits(contents: Contents, fit: Fit, chooses_widths: bool) -> None:
    if chooses_widths and not all(layer.grid.symmetric for layer in contents.linears):
        fit.problems.append("--target-bits may choose int8, which it holds only as sym. Use --scheme sym.")


@dataclass(frozen=True)
class Preset:
    format: str
    defaults: dict[str, Any]
    limits: Callable[[Contents, Fit, bool], None]


PRESETS = {
    "gguf": Preset("gguf", {"scheme": "sym", "group_size": 32, "scale_dtype": "fp16"}, _gguf_limits),
    # Negative scales, which the full range has, corrupt vLLM's int8 activations.
    "vllm": Preset(
        "compressed-tensors", {"scheme": "sym", "sym_range": "restricted", "head_bits": "none"}, _vllm_limits
    ),
}


def require_exportable(name: str, contents: Contents, chooses_widths: bool) -> None:
    destination = PRESETS[name]
    fit = FORMATS[destination.format](contents)
    destination.limits(contents, fit, chooses_widths)
    if conflict := next(iter(fit.problems), fit.rounding):
        raise InputError(f"This conflicts with --for {name}. {conflict}")
    for note in fit.notes:
        notice_once(f"As {destination.format}: {note}")
