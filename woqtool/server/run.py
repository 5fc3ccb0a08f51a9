"""Starting the server, and stopping it."""

import gc
import ipaddress
import signal
import socket

import uvicorn

from woqtool.base.errors import InputError
from woqtool.base.progress import notice, status
from woqtool.base.text import counted, describe_runtime, human_bytes
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.runtime.options import RuntimeOptions
from woqtool.server.app import make_app
from woqtool.server.batcher import Batcher
from woqtool.server.model import ServedModel
from woqtool.server.settings import BODY_SECONDS, ServerSettings
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.reader import GgufFile

USUAL_GC_THRESHOLD = 700  # Python's default, which the command line raises to start faster


def run_server(
    file: Checkpoint | GgufFile, settings: ServerSettings, options: RuntimeOptions, speculation: SpeculationOptions
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the open requests are answered."""
    with _bound_socket(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            notice(f"Anyone who can reach port {port} can use this model. Set WOQ_API_KEY, or leave out --host.")
        model = ServedModel(file, settings, options, speculation)
        batcher = Batcher(model, settings.max_queue)
        batcher.start()
        app = make_app(model, batcher, settings.api_key)
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", ws="none"))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has drained.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()
        gc.set_threshold(USUAL_GC_THRESHOLD)
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        memory = f", and up to {human_bytes(model.limits.kv_bytes)} of KV cache" if model.limits.kv_bytes else ""
        status(
            f"{describe_runtime(model.engine.runtime)}; a context of {model.context:,}, "
            f"{counted(model.limits.sequences, 'sequence')} at once{memory}"
        )
        status(f"Serving {model.names[0]} at http://{address}:{port}/v1")
        try:
            server.run([listener])
        finally:
            batcher.close()


def _bound_socket(host: str, port: int) -> socket.socket:
    """Binds the port, so that a failure shows before the model is loaded. Connections are refused until `listen`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # A client that has stopped reading would block the shutdown for ever.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * BODY_SECONDS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "no such host"
        raise InputError(f"woq can't listen on {host}:{port}: {cause}. Choose another --port or --host.") from error
    return listener
