"""woq: weight-only quantization of language models. The public API is what `__all__` lists."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import InputError, MachineError, WoqError

if TYPE_CHECKING:
    from woqtool.api import evaluate, export, import_checkpoint, load, quantize, run_recipe
    from woqtool.engines.generation import Generation, Generator
    from woqtool.gate.report import RunReport
    from woqtool.pipeline.evaluate import Evaluation
    from woqtool.pipeline.export import ExportResult
    from woqtool.pipeline.quantize import QuantizeResult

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
    """Imports a public name when it is first used, so that `import woqtool` is quick."""
    if name in __all__:
        module = "engines.generation" if name in ("Generation", "Generator") else "api"
        return getattr(import_module(f"woqtool.{module}"), name)
    raise AttributeError(f"module 'woqtool' has no attribute {name!r}")
