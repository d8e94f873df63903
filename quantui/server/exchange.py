"""A request's way from its client to a model's worker, and back."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from quantui.core.errors import QuantUIError
from quantui.engine.context import MAX_RUNNING
from quantui.engine.errors import RequestError
from quantui.engine.queries import Query
from quantui.engine.request import Accepted, CompletionOutput, Request
from quantui.server.answers import Answer
from quantui.server.bodies import MAX_CHOICES, GenerationBody, Json
from quantui.server.catalogue import Catalogue, ServedModel, context_of
from quantui.server.conversation import ConversationBody
from quantui.server.errors import ApiError, api_error
from quantui.server.metrics import Metrics, Tally
from quantui.server.reading import MAX_BODY_BYTES, MAX_TEXT_BYTES, parse_body, read_body
from quantui.server.tokenizer import Question

_UNREAD_SECONDS = 60
_HEARTBEAT_SECONDS = 15.0
_LARGE_BYTES = 32_000
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the chunks back.
]

# Starlette's pool would start a thread, with a heap of its own, for each request of a burst, and the page shares it.
_THREADS = ThreadPoolExecutor(2)
_FOR_LARGE_BODIES = ThreadPoolExecutor(2)  # Pictures and schemas can take seconds to check.

_Result = TypeVar("_Result")
_Events = asyncio.Queue[Any]
"""The worker's, and None when the client has hung up."""


@dataclass
class Service:
    """What the routes of one server share."""

    catalogue: Catalogue
    metrics: Metrics = field(default_factory=Metrics)
    _places: int = 0

    @contextmanager
    def holding(self, places: int) -> Iterator[None]:
        """A choice takes a place in the queue, and so does as much of a picture as the longest text."""
        if self._places + places > MAX_RUNNING + MAX_CHOICES:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")
        self._places += places
        try:
            yield
        finally:
            self._places -= places

    async def read(self, request: HttpRequest, held: ExitStack, most: int, make: Callable[[Json], _Result]) -> _Result:
        held.enter_context(self.holding(1))  # A full queue does not even read the body.
        if request.method != "POST":
            return make(dict(request.query_params))
        content = await read_body(request, most, lambda: held.enter_context(self.holding(1)))
        threads = _FOR_LARGE_BODIES if len(content) > _LARGE_BYTES else _THREADS
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: make(parse_body(content)))

    @asynccontextmanager
    async def submitted(self, served: ServedModel, work: Request | Query, receive: Receive) -> AsyncIterator[_Events]:
        pool, loop, events = self.catalogue.pool, asyncio.get_running_loop(), _Events()
        with ExitStack() as held:
            worker = await aside(held.enter_context, pool.use(served.options, served.client, served.version))
            if not worker.in_memory:
                await asyncio.wrap_future(worker.facts)
                await aside(pool.load, [worker])
            await asyncio.wrap_future(worker.loaded)
            work = replace(work, context=context_of(pool, worker, served.options))
            held.enter_context(worker.submit(work, lambda event: loop.call_soon_threadsafe(events.put_nowait, event)))
            held.callback(asyncio.create_task(_watch_for_hang_up(receive, events)).cancel)
            yield events


@dataclass
class Generating:
    """Sends its own response, so that the request lasts exactly as long as the client listens."""

    service: Service
    body: type[GenerationBody]
    answer: Callable[[str, Any, Request, Accepted], Answer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, send, arrived = self.service, partial(_send_in_time, send), time.monotonic()
        most = MAX_BODY_BYTES if issubclass(self.body, ConversationBody) else MAX_TEXT_BYTES
        with suppress(ClientDisconnect, _Reported), ExitStack() as held:
            body, request = await service.read(HttpRequest(scope, receive), held, most, self._checked)
            held.enter_context(service.holding(request.sequences - 1))
            served = await aside(service.catalogue.find, body.model)
            tally = Tally(service.metrics, served.name, request, arrived)
            with tally.counting():
                async with service.submitted(served, request, receive) as events:
                    tally.accept(accepted := await _verdict(events, body.turns_field))
                    answer = self.answer(served.name, body, request, accepted)
                    outputs = _outputs(answer, tally, events)
                    if body.stream:
                        await _stream(answer, outputs, send)
                        return
                    whole = [output async for output in outputs if isinstance(output, CompletionOutput)]
            response = await aside(lambda: _json_response(answer.whole(whole)))
            await response(scope, receive, send)

    def _checked(self, sent: Json) -> tuple[GenerationBody, Request]:
        return (body := self.body.parse(sent)), body.request()


@dataclass
class Asking:
    """For what the tokenizer can answer."""

    service: Service
    question: Callable[[Json], Question]
    turns_field: str = "messages"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        with suppress(ClientDisconnect), ExitStack() as held:
            model, query, worded = await service.read(HttpRequest(scope, receive), held, MAX_BODY_BYTES, self.question)
            async with service.submitted(await aside(service.catalogue.find, model), query, receive) as events:
                found = await _verdict(events, self.turns_field)
            response = await aside(lambda: _json_response(worded(found)))
            await response(scope, receive, partial(_send_in_time, send))


class _Reported(QuantUIError):
    """A failure that its stream has told of."""


async def aside(work: Callable[..., _Result], *arguments: object) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


def _json_response(content: Json) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


async def _send_in_time(send: Send, message: Message) -> None:
    """A client that stays connected and stops reading would keep its place in the queue for ever."""
    try:
        async with asyncio.timeout(_UNREAD_SECONDS):
            await send(message)
    except TimeoutError as error:
        raise ClientDisconnect from error


async def _watch_for_hang_up(receive: Receive, events: _Events) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    events.put_nowait(None)


async def _next(events: _Events) -> Any:
    if (event := await events.get()) is None:
        raise ClientDisconnect
    if isinstance(event, Exception):
        raise event
    return event


async def _verdict(events: _Events, turns_field: str) -> Any:
    try:
        return await _next(events)
    except RequestError as error:
        error.param = turns_field if error.param == "messages" else error.param
        raise


async def _outputs(answer: Answer, tally: Tally, events: _Events) -> AsyncIterator[CompletionOutput | list[Json]]:
    """Before each wait it gives chunks in place of an output: none, or a heartbeat after a long silence."""
    while not answer.complete:
        if events.empty():
            yield []
        try:
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                output = await _next(events)
        except TimeoutError:
            yield answer.heartbeat()
        else:
            answer.note(output)
            tally.note(output)
            yield output


async def _stream(answer: Answer, outputs: AsyncIterator[CompletionOutput | list[Json]], send: Send) -> None:
    async def write(chunks: list[Json], last: bool = False) -> None:
        if (text := "".join(map(answer.frame, chunks)) + answer.trailer * last) or last:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    unsent = answer.opening_chunks()
    try:
        async for output in outputs:
            if isinstance(output, CompletionOutput):
                unsent += answer.chunks(output)
            else:  # One write for all that has come, and then a wait in which a hang-up can show.
                await write(unsent + output)
                unsent = []
    except QuantUIError as error:
        await write(unsent + answer.failure(api_error(error)), last=True)
        raise _Reported(str(error)) from error
    await write(unsent, last=True)
