import os
from typing import Any

from woqtool.base.errors import MachineError
from woqtool.base.option import select, take
from woqtool.cli import options
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.runtime.options import RuntimeOptions
from woqtool.server.settings import ServerSettings
from woqtool.storage.checkpoint.reader import DEFAULT_PATH
from woqtool.storage.opening import open_model_file

EXTRA = ("fastapi", "llguidance", "prometheus_client", "starlette", "uvicorn")


@options.with_flags(select(ServerSettings), options.RUNTIME, options.SPECULATION)
def serve(path: options.ModelPath = DEFAULT_PATH, debug: options.Debug = False, **given: Any) -> None:
    """Serve a checkpoint or a GGUF through OpenAI's API."""
    if given["api_key"] is None:
        given["api_key"] = os.environ.get("WOQ_API_KEY", "").strip() or None
    speculation = SpeculationOptions(**take(given, SpeculationOptions))
    settings, runtime = ServerSettings(**take(given, ServerSettings)), RuntimeOptions(**given)
    file = open_model_file(path)
    try:
        from woqtool.server.run import run_server
    except ModuleNotFoundError as error:
        if error.name not in EXTRA:
            raise
        raise MachineError(
            f"woq serve needs {error.name}. Install woq with its extra: pip install '.[serve]' in a clone."
        ) from error
    run_server(file, settings, runtime, speculation)
