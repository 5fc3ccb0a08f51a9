"""`woq diagnose`, from its arguments to its result."""

from woqtool.audit.finding import Diagnosis
from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.engines.remote.client import is_url
from woqtool.locations.locate import locate
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.targets.opening import open_stored
from woqtool.targets.quantized import Quantized
from woqtool.targets.server import ServerTarget


def diagnose_file(target: Quantized, options: RuntimeOptions, source: str | None, adapter: str | None) -> Diagnosis:
    target.require_engine(options)
    return target.diagnose(target.source(source, adapter).model, target.engines.choose(options, target.label))


def diagnose_server(
    url: str,
    file: str | None,
    served_name: str | None,
    options: RuntimeOptions,
    source: str | None,
    adapter: str | None,
) -> Diagnosis:
    if file is None or is_url(file):
        raise InputError("A server is compared with the file that it is said to run. Give that with --file.")
    server = ServerTarget.at(url, served_name, lambda: locate(str(source)), beside=())
    server.require_engine(options)
    target = open_stored(file)
    server.require_log_probabilities()
    return server.audit_serving(target, _float_model(target, source, adapter), options)


def _float_model(file: Quantized, source: str | None, adapter: str | None) -> SourceModel | None:
    """Returns the float model if it is given or can be found. The file alone is enough to check a server."""
    try:
        return file.source(source, adapter).model
    except InputError as error:
        if source is not None or adapter is not None:
            raise
        if "imported" not in file.origin:
            notice(f"The server is compared with the file alone: {error}")
        return None
