"""woq: weight-only quantization of language models. The public API is what `__all__` lists."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from woqtool.errors import InputError, MachineError, WoqError

if TYPE_CHECKING:
    from woqtool.api import (
        Evaluation,
        ExportResult,
        Generation,
        Generator,
        QuantizeResult,
        RunReport,
        evaluate,
        export,
        import_checkpoint,
        load,
        quantize,
        run_recipe,
    )

__all__ = [
    "Evaluation",
    "ExportResult",
    "Generation",
    "Generator",
    "InputError",
    "MachineError",
    "QuantizeResult",
    "RunReport",
    "WoqError",
    "evaluate",
    "export",
    "import_checkpoint",
    "load",
    "quantize",
    "run_recipe",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("woqtool.api"), name)
    raise AttributeError(f"module 'woqtool' has no attribute {name!r}")
