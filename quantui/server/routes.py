"""The routes under /v1."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantui.core.errors import QuantUIError
from quantui.engine.pool import ModelPool
from quantui.engine.request import Accepted, CompletionOutput, Event
from quantui.engine.worker import MAX_RUNNING
from quantui.server.access import check_access
from quantui.server.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from quantui.server.catalogue import Catalogue, Results, no_such_model
from quantui.server.errors import ApiError, api_error
from quantui.server.responses import ChatCompletion, Completion, Json, TextCompletion, model_object

MAX_BODY_BYTES = 4_000_000
_BODY_SECONDS = _UNREAD_SECONDS = 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the chunks back.
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

# Starlette's pool would start a thread, with a heap of its own, for each request of a burst, and the page shares it.
_THREADS = ThreadPoolExecutor(2)

_Result = TypeVar("_Result")
_Events = asyncio.Queue[Event | None]
"""None when the client has hung up."""


def results_api(pool: ModelPool, key: str | None) -> Mount:
    """The API for the app's results, as a route that must come before the page's. No key means loopback only."""
    return Mount("/v1", build_api(Results(pool), key))


def build_api(catalogue: Catalogue, key: str | None, prefix: str = "") -> Starlette:
    def models(request: HttpRequest) -> Response:
        return JSONResponse({"object": "list", "data": [model_object(*offer) for offer in catalogue.offers().items()]})

    def model(request: HttpRequest) -> Response:
        name = request.path_params["name"]
        if name in (offers := catalogue.offers()):
            return JSONResponse(model_object(name, offers[name]))
        raise no_such_model(name)

    load = _Load()
    routes = [
        Route(f"{prefix}/models", models),
        Route(f"{prefix}/models/{{name:path}}", model),
        Route(f"{prefix}/chat/completions", _Completions(catalogue, load, ChatBody, ChatCompletion), methods=["POST"]),
        Route(f"{prefix}/completions", _Completions(catalogue, load, CompletionBody, TextCompletion), methods=["POST"]),
    ]
    handlers = dict.fromkeys((ApiError, QuantUIError, HTTPException, Exception), _error_response)
    return Starlette(routes=routes, middleware=[Middleware(_Guard, key)], exception_handlers=handlers)


async def _error_response(request: HttpRequest, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        remedy = "There are GET /v1/models, POST /v1/chat/completions and POST /v1/completions."
        headers = error.headers
        error = ApiError(error.status_code, f"There is no {request.method} {request.scope['path']:.200}. {remedy}")
    error = api_error(error)
    return JSONResponse(error.body, error.status, headers or _ERROR_HEADERS.get(error.status))


@dataclass
class _Guard:
    app: ASGIApp
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        try:
            if scope["type"] == "http":
                check_access(Headers(scope=scope), self.key)
        except ApiError as error:
            app = await _error_response(HttpRequest(scope), error)
        await app(scope, receive, send)


class _Load:
    """The choices that are running or waiting."""

    def __init__(self) -> None:
        self._choices = 0

    @contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        if self._choices + choices > MAX_RUNNING + MAX_CHOICES:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")
        self._choices += choices
        try:
            yield
        finally:
            self._choices -= choices


@dataclass
class _Completions:
    """Sends its own response, so that the request lasts exactly as long as the client listens."""

    catalogue: Catalogue
    load: _Load
    body: type[Body]
    completion: type[Completion]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        send = partial(_send_in_time, send)
        with suppress(ClientDisconnect), self.load.holding(1):  # A full queue does not even read the body.
            body = await _aside(self.body.parse, await _read_body(HttpRequest(scope, receive)))
            request, events = await _aside(body.request), _Events()
            with self.load.holding(request.sequences - 1):
                with ExitStack() as held:
                    model, options, client, version = await _aside(self.catalogue.find, body.model)
                    worker = await _aside(held.enter_context, self.catalogue.pool.use(options, client, version))
                    if not worker.in_memory:
                        await asyncio.wrap_future(worker.facts)
                        await _aside(self.catalogue.pool.load, [worker])
                    held.enter_context(
                        worker.submit(replace(request, context=options.context), _from_any_thread(events))
                    )
                    held.enter_context(_watching_for_hang_up(receive, events))
                    accepted = await _next(events)
                    assert isinstance(accepted, Accepted)
                    completion = self.completion(model, request, accepted)
                    if body.stream:
                        await _stream(completion, events, send, bool(body.stream_options.include_usage))
                        return
                    outputs = []
                    while not completion.complete:
                        outputs.append(await _next_output(completion, events))
                response = await _aside(lambda: JSONResponse(completion.whole(outputs)))
                await response(scope, receive, send)


async def _aside(work: Callable[..., _Result], *arguments: object) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


async def _read_body(request: HttpRequest) -> bytes:
    too_large = ApiError(413, f"The body is over {MAX_BODY_BYTES:,} bytes. Send a shorter prompt.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise ApiError(408, f"The body took over {_BODY_SECONDS} s to arrive. Send the request again.") from error
    return bytes(content)


async def _send_in_time(send: Send, message: Message) -> None:
    """A client that stays connected and stops reading would keep its place in the queue for ever."""
    try:
        async with asyncio.timeout(_UNREAD_SECONDS):
            await send(message)
    except TimeoutError as error:
        raise ClientDisconnect from error


@contextmanager
def _watching_for_hang_up(receive: Receive, events: _Events) -> Iterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        events.put_nowait(None)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


def _from_any_thread(events: _Events) -> Callable[[Event], object]:
    loop = asyncio.get_running_loop()
    return lambda event: loop.call_soon_threadsafe(events.put_nowait, event)


async def _next(events: _Events) -> Event:
    if (event := await events.get()) is None:
        raise ClientDisconnect
    if isinstance(event, Exception):
        raise event
    return event


async def _next_output(completion: Completion, events: _Events) -> CompletionOutput:
    output = await _next(events)
    assert isinstance(output, CompletionOutput)
    completion.note(output)
    return output


async def _stream(completion: Completion, events: _Events, send: Send, with_usage: bool) -> None:
    async def write(chunks: list[Json]) -> None:
        blank = {"usage": None} if with_usage else {}
        if text := "".join(f"data: {json.dumps(blank | chunk)}\n\n" for chunk in chunks):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    unsent = completion.opening_chunks()
    try:
        while not completion.complete:
            if events.empty():  # One write for all that has come, and then a wait in which a hang-up can show.
                await write(unsent)
                unsent = []
            unsent += completion.chunks(await _next_output(completion, events))
        unsent += [completion.usage_chunk()] if with_usage else []
    except QuantUIError as error:
        unsent.append(api_error(error).body)
    await write(unsent)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
