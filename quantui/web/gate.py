"""What each request passes before Gradio sees it."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantui.web.visitor import Visitors, introduce


class Gate:
    def __init__(self, app: ASGIApp, visitors: Visitors) -> None:
        self._app, self._visitors = app, visitors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"].state.visitors = self._visitors

        async def send_page(message: Message) -> None:
            if message["type"] == "http.response.start":
                response = Response()
                response.raw_headers = message["headers"]
                introduce(Request(scope), response)
            await send(message)

        is_page = scope["type"] == "http" and scope["path"] == "/"
        await self._app(scope, receive, send_page if is_page and self._visitors.limits else send)
