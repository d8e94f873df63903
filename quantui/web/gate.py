"""What each request passes before Gradio sees it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantui.web.addresses import is_from_this_machine
from quantui.web.visitor import COOKIE, Visitors, introduce

_API = "/gradio_api/"
_FILE, _UPLOAD = _API + "file=", _API + "upload"
# Gradio has many more, some of which fetch addresses or run ffmpeg for whoever asks.
_PAGE_NEEDS = re.compile(
    _API + r"(queue/(join|data)|heartbeat/\w+|upload|upload_progress|cancel|reset|info|app_id|startup-events|file=.*)"
)
_FORM_BYTES = 1_000_000


class Gate:
    def __init__(self, app: ASGIApp, visitors: Visitors, has_login: bool) -> None:
        self._app, self._visitors, self._has_login = app, visitors, has_login
        self._uploaders: dict[str, set[str | None]] = defaultdict(set)
        """By the folder that Gradio names after an upload's content."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"].state.visitors = self._visitors
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif limits := self._visitors.limits:
            await self._public(Request(scope, receive), limits.upload_bytes, send)
        elif self._has_login or is_from_this_machine(Request(scope).headers):
            await self._app(scope, receive, send)
        else:
            remedy = "Open it at 127.0.0.1 or localhost, or start it with --auth USER:PASSWORD."
            await PlainTextResponse(f"Without a login, the app answers only this machine. {remedy}", 403)(
                scope, receive, send
            )

    async def _public(self, request: Request, upload_bytes: int, send: Send) -> None:
        path, browser, body = request.scope["path"], request.cookies.get(COOKIE), bytearray()

        async def refuse(status: int, reason: str) -> None:
            await PlainTextResponse(reason, status)(request.scope, request.receive, send)

        if path.startswith(_API) and not _PAGE_NEEDS.fullmatch(path):
            return await refuse(404, "Not Found")
        async for chunk in request.stream():
            body += chunk
            if len(body) > _FORM_BYTES + upload_bytes * (path == _UPLOAD):
                return await refuse(413, "That is more than this public app takes at once.")
        named = [path.removeprefix(_FILE)] if path.startswith(_FILE) else []
        if body and path.startswith(_API) and path != _UPLOAD:
            try:
                named += _files_in(json.loads(body))
            except (ValueError, RecursionError):
                return await refuse(400, "That is not JSON.")
        if not all(self._may_name(file, browser) for file in named):
            return await refuse(403, "That file is not one of yours.")

        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]
        status = 0

        async def replay() -> Message:
            return unread.pop() if unread else await request.receive()

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if path == "/" and message["type"] == "http.response.start":
                response = Response()
                response.raw_headers = message["headers"]
                introduce(request, response)
            if path == _UPLOAD and status == 200 and message.get("body"):
                for file in json.loads(message["body"]):
                    self._uploaders[_parts(file)[-2]].add(browser)
            await send(message)

        return await self._app(request.scope, replay, watch)

    def _may_name(self, file: str, browser: str | None) -> bool:
        """Gradio would fetch an address or anyone's upload, and name its own folders in refusing the rest."""
        uploaders = [self._uploaders[part] for part in _parts(file) if part in self._uploaders]
        return Path(os.path.normpath(file)).is_relative_to(get_upload_folder()) and all(
            browser in each for each in uploaders
        )


def _parts(file: str) -> list[str]:
    return re.split(r"[/\\]", file.lower())


def _files_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "path" in value:
        yield str(value["path"])
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _files_in(child)
