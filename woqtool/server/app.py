"""The HTTP routes, and the handling of a completion request from its body to the last byte of its reply."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import fastapi
import prometheus_client
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.server.batcher import Batcher
from woqtool.server.choice import Choice, Delta
from woqtool.server.errors import ApiError, busy, internal
from woqtool.server.model import ServedModel
from woqtool.server.replies import ChatReply, CompletionReply, Reply
from woqtool.server.schema import ChatRequest, CompletionRequest, Request, parse_body
from woqtool.server.settings import BODY_SECONDS, MAX_BODY_BYTES
from woqtool.server.tasks import make_tasks
from woqtool.tokenization.interface import TooLong

COMPLETIONS: dict[str, tuple[type[Request], type[Reply]]] = {
    "/v1/completions": (CompletionRequest, CompletionReply),
    "/v1/chat/completions": (ChatRequest, ChatReply),
}
CLIENT_LEFT = 499  # nginx's status for a client that has disconnected. It appears only in the metrics.
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(model: ServedModel, batcher: Batcher, api_key: str | None) -> ASGIApp:
    app = fastapi.FastAPI(openapi_url=None)
    card = {"id": model.names[0], "object": "model", "created": int(time.time()), "owned_by": "woq"}
    card["max_model_len"] = model.context

    @app.exception_handler(ApiError)
    async def refuse(_: fastapi.Request, error: ApiError) -> Response:
        return _json(error.body, error.status)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: fastapi.Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"
        return await refuse(request, ApiError(f"{error.detail}. This server has {routes}.", status=error.status_code))

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"}) if batcher.is_alive() else _json({"status": "failed"}, 503)

    @app.get("/metrics")
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(model.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models(request: fastapi.Request) -> Response:
        _authorize(request, api_key)
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(request: fastapi.Request, name: str) -> Response:
        _authorize(request, api_key)
        model.require_name(name)
        return _json(card)

    completions = Completions(model, batcher, api_key)
    for path in COMPLETIONS:
        app.router.add_route(path, completions, ["POST"])  # type: ignore[arg-type]
    return app if api_key is None else _open_to_pages(app)


def _open_to_pages(app: ASGIApp) -> ASGIApp:
    """Lets any web page call the routes that need the key. A browser never sends a bearer token on its own."""
    shared = CORSMiddleware(
        app, ["*"], ["GET", "POST"], ["*"], allow_private_network=True, expose_headers=["Retry-After"]
    )

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        await (shared if scope["path"].startswith("/v1/") else app)(scope, receive, send)

    return route


class Completions:
    """The completion routes, as a raw ASGI application: it must notice a disconnect even while it sends nothing."""

    def __init__(self, model: ServedModel, batcher: Batcher, api_key: str | None) -> None:
        self._model, self._batcher, self._api_key = model, batcher, api_key
        self._open = 0  # the number of requests that are between their first byte and their last

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open += 1
        try:
            status = await self._answer(fastapi.Request(scope, receive), send)
        except ClientDisconnect:
            status = CLIENT_LEFT
            notice("A client left before its answer was complete.")
        except Exception as error:
            refusal = _explained(error)
            status = refusal.status
            await _json(refusal.body, status)(scope, receive, send)
        finally:
            self._open -= 1
        self._model.metrics.requests.labels(status).inc()

    async def _answer(self, http: fastapi.Request, send: Send) -> int:
        _authorize(http, self._api_key)
        if self._open > 2 * self._batcher.capacity:  # This bounds the memory that request bodies take.
            raise busy("Too many requests are open.")
        body = await _read_body(http)
        events: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def tell(event: Delta | Exception) -> None:
            with suppress(RuntimeError):  # The event loop may have closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        reply = await run_in_threadpool(self._prepare, *COMPLETIONS[http.scope["path"]], body, tell)
        del body
        self._batcher.submit(reply.choices)
        watcher = asyncio.create_task(_watch(http.receive, events))
        try:
            deltas = _deltas(events, len(reply.choices), watcher)
            if reply.request.stream:
                return await _stream(reply, deltas, send)
            whole = await run_in_threadpool(reply.whole, [delta async for delta in deltas])
            await _json(whole)(http.scope, http.receive, send)
            return 200
        finally:
            watcher.cancel()
            self._batcher.abandon(reply.choices)

    def _prepare(self, kind: type[Request], reply: type[Reply], body: bytes, tell: Callable[[Any], object]) -> Reply:
        request = parse_body(kind, body)
        tasks = [task for task in make_tasks(self._model, request, self._batcher.capacity) for _ in range(request.n)]
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        choices = [Choice(self._model, task, index, seed, tell) for index, task in enumerate(tasks)]
        return reply(self._model, request, choices)


def _authorize(request: fastapi.Request, api_key: str | None) -> None:
    if api_key is None:
        if "origin" in request.headers:  # Otherwise any web page open on this machine could use the model.
            raise ApiError("A request from a browser needs a key. Start the server with --api-key.", status=403)
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
        raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")


async def _read_body(request: fastapi.Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
        return bytes(body).removeprefix(b"\xef\xbb\xbf")
    raise ApiError(f"The body didn't arrive within {BODY_SECONDS} s.", status=408)


async def _watch(receive: Receive, events: asyncio.Queue[Delta | Exception]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    events.put_nowait(ClientDisconnect())


async def _deltas(
    events: asyncio.Queue[Delta | Exception], choices: int, watcher: asyncio.Task[None]
) -> AsyncIterator[Delta]:
    while choices:
        # A backlog of events would otherwise be written to a closed socket, and asyncio logs each such write.
        await asyncio.sleep(0)
        if watcher.done():
            raise ClientDisconnect
        event = await events.get()
        if isinstance(event, Exception):
            raise event
        choices -= event.finish_reason is not None
        yield event


async def _stream(reply: Reply, deltas: AsyncIterator[Delta], send: Send) -> int:
    async def send_event(data: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        async for delta in deltas:
            if chunk := reply.chunk(delta):
                await send_event(json.dumps(chunk))
    except ClientDisconnect:
        raise
    except Exception as error:
        refusal = _explained(error)
        await send_event(json.dumps(refusal.body), more=False)
        return refusal.status
    if reply.request.stream_options.include_usage:
        await send_event(json.dumps(reply.usage_chunk()))
    await send_event("[DONE]", more=False)
    return 200


def _explained(error: Exception) -> ApiError:
    """Returns the error as the client is to see it, and logs it if it is unexpected."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(str(error), code="context_length_exceeded" if isinstance(error, TooLong) else None)
    notice(str(refusal := internal(error)))
    return refusal


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, ERROR_HEADERS.get(status), "application/json")
