"""The routes of the API, and what each request passes on its way to them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantui.core.errors import QuantUIError
from quantui.engine.pool import ModelPool
from quantui.server import tokenizer
from quantui.server.access import check_access
from quantui.server.bodies import Json
from quantui.server.catalogue import Catalogue, Results, no_such_model
from quantui.server.chat import ChatBody, ChatCompletion
from quantui.server.completions import CompletionBody, TextCompletion
from quantui.server.errors import ApiError, api_error
from quantui.server.exchange import Asking, Generating, Service, aside
from quantui.server.messages import Message as AnthropicMessage
from quantui.server.messages_body import MessagesBody
from quantui.server.metrics import Metrics
from quantui.server.responses import Response as OpenAiResponse
from quantui.server.responses_body import ResponsesBody

_AT_THE_ROOT = ("/health", "/metrics", "/tokenize", "/detokenize", "/tokenizer_info")
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_HUNG_UP = 499  # As nginx counts it.


def is_api_path(path: str) -> bool:
    return path.startswith("/v1/") or path in _AT_THE_ROOT


def results_api(pool: ModelPool, key: str | None) -> list[Route]:
    """The API for the app's results, as routes that must come before the page's. No key means loopback only."""
    api = build_api(Results(pool), key)
    return [Route(path, api) for path in ("/v1/{rest:path}", *_AT_THE_ROOT)]


def build_api(catalogue: Catalogue, key: str | None) -> Starlette:
    service = Service(catalogue)

    def models(request: Request) -> Response:
        data = [_model_object(request, *offer) for offer in catalogue.offers().items()]
        return JSONResponse({"object": "list", "data": data, "has_more": False})

    def model(request: Request) -> Response:
        name = request.path_params["name"]
        if name in (offers := catalogue.offers()):
            return JSONResponse(_model_object(request, name, offers[name]))
        raise no_such_model(name)

    async def health(request: Request) -> Response:
        ready = await aside(catalogue.ready)
        return JSONResponse({"status": "ok" if ready else "loading"}, 200 if ready else 503)

    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=media_type)

    count_input = partial(tokenizer.count_tokens, ResponsesBody, {"object": "response.input_tokens"})
    posted: dict[str, ASGIApp] = {
        "/v1/chat/completions": Generating(service, ChatBody, ChatCompletion),
        "/v1/completions": Generating(service, CompletionBody, TextCompletion),
        "/v1/responses": Generating(service, ResponsesBody, OpenAiResponse),
        "/v1/responses/input_tokens": Asking(service, count_input, ResponsesBody.turns_field),
        "/v1/messages": Generating(service, MessagesBody, AnthropicMessage),
        "/v1/messages/count_tokens": Asking(service, partial(tokenizer.count_tokens, MessagesBody, {})),
        "/tokenize": Asking(service, tokenizer.tokenize),
        "/detokenize": Asking(service, tokenizer.detokenize),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posted.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/tokenizer_info", Asking(service, tokenizer.describe_tokenizer), methods=["GET"]),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers = dict.fromkeys((ApiError, QuantUIError, HTTPException, Exception), _error_response)
    middleware = [Middleware(_Counting, service.metrics, routes), Middleware(_Guard, key)]
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


def _is_anthropics(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


def _model_object(request: Request, name: str, created: float) -> Json:
    if _is_anthropics(request):
        made = datetime.fromtimestamp(int(created), UTC).isoformat()
        return {"id": name, "type": "model", "display_name": name, "created_at": made, "lifecycle": "active"}
    return {"id": name, "object": "model", "created": int(created), "owned_by": "quantui"}


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        remedy = "To generate, POST to /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages."
        headers = error.headers
        error = ApiError(error.status_code, f"There is no {request.method} {request.scope['path']:.200}. {remedy}")
    error = api_error(error)
    body = error.for_anthropic() if _is_anthropics(request) else error.for_openai()
    return JSONResponse(body, error.status, headers or _ERROR_HEADERS.get(error.status))


@dataclass
class _Guard:
    app: ASGIApp
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        try:
            # A probe has no key. A server without one still answers only its own machine.
            if scope["type"] == "http" and not (self.key and scope["path"] == "/health"):
                check_access(Request(scope).headers, self.key)
        except ApiError as error:
            app = await _error_response(Request(scope), error)
        await app(scope, receive, send)


@dataclass
class _Counting:
    app: ASGIApp
    metrics: Metrics
    routes: list[Route]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        uncounted = scope["type"] == "http"

        def count(status: int) -> None:
            nonlocal uncounted
            if uncounted:
                route = next(
                    (each.path_format for each in self.routes if each.matches(scope)[0] != Match.NONE), "other"
                )
                self.metrics.requests.labels(route, status).inc()
            uncounted = False

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                count(message["status"])
            await send(message)

        try:
            await self.app(scope, receive, counting)
        except Exception:
            count(500)
            raise
        count(_HUNG_UP)
