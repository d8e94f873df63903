"""What each request passes before Gradio sees it."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantui.jobs.caller import Limits
from quantui.server.access import check_access
from quantui.server.errors import ApiError
from quantui.server.routes import is_api_path
from quantui.web.login import while_logged_in
from quantui.web.visitor import COOKIE, WINDOW, Visitors, introduce

_API = "/gradio_api/"
_FILE, _UPLOAD, _EVENTS = _API + "file=", _API + "upload", _API + "queue/data"
# Gradio has many more, some of which fetch addresses or run ffmpeg for whoever asks.
_PAGE_NEEDS = re.compile(
    _API + r"(queue/(join|data)|component_server/|heartbeat/\w+|upload|upload_progress|cancel|reset|info|app_id"
    r"|startup-events|file=.*)"
)
_FORM_BYTES = 1_000_000


class Gate:
    def __init__(self, app: ASGIApp, visitors: Visitors, has_login: bool) -> None:
        self._app, self._visitors, self._has_login = app, visitors, has_login
        self._uploaders: dict[str, set[str | None]] = defaultdict(set)
        """By the folder that Gradio names after an upload's content."""
        self._uploaded: Counter[str | None] = Counter()
        """Bytes by browser, since the day began."""
        self._day = date.today()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"].state.visitors = self._visitors
        if scope["type"] != "http" or (is_api_path(scope["path"]) and not self._visitors.limits):
            await self._app(scope, receive, send)  # The API has a guard of their own.
        elif refusal := await self._refusal(Request(scope)):
            await refusal(scope, receive, send)
        elif self._has_login:
            await while_logged_in(self._admitted, scope, receive, send)
        else:
            await self._admitted(scope, receive, send)

    async def _admitted(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: Awaitable[None]
        if limits := self._visitors.limits:
            answer = self._public(Request(scope, receive), limits, send)
        else:
            answer = self._app(scope, receive, send)
        try:
            await answer
        except RuntimeError as error:
            # A reload can leave an event stream with no session. Gradio tells the page, and then raises all the same.
            if not (scope["path"].endswith(_EVENTS) and isinstance(error.__cause__, HTTPException)):
                raise
            await send({"type": "http.response.body", "body": b""})

    async def _refusal(self, request: Request) -> Response | None:
        """Another site may link to the page, but may not call it through its user's browser."""
        headers = request.headers
        follows_link = request.method == "GET" and headers.get("sec-fetch-mode") == "navigate"
        if self._has_login:
            if not follows_link and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
                return PlainTextResponse("The app does not answer other web pages.", 403)
        elif not self._visitors.limits:
            try:
                check_access({"host": headers.get("host", "")} if follows_link else headers, None)
            except ApiError:
                remedy = "Open it at 127.0.0.1 or localhost, or start it with --auth USER:PASSWORD."
                return PlainTextResponse(f"Without a login, the app answers only its own page here. {remedy}", 403)
        return None

    async def _public(self, request: Request, limits: Limits, send: Send) -> None:
        path, browser, body = request.scope["path"], request.cookies.get(COOKIE), bytearray()

        async def refuse(status: int, reason: str) -> None:
            await PlainTextResponse(reason, status)(request.scope, request.receive, send)

        if path.startswith(_API) and not _PAGE_NEEDS.fullmatch(path):
            return await refuse(404, "Not Found")
        async for chunk in request.stream():
            body += chunk
            if len(body) > _FORM_BYTES + limits.upload_bytes * (path == _UPLOAD):
                return await refuse(413, "That is more than this public app takes at once.")
        if path == _UPLOAD and not self._count_upload(len(body), browser, limits):
            return await refuse(429, "This public app takes no more uploads today.")
        named = [path.removeprefix(_FILE)] if path.startswith(_FILE) else []
        if body and path.startswith(_API) and path != _UPLOAD:
            try:
                form = json.loads(body)
                named += _files_in(form)
                request.scope[WINDOW] = str(form.get("session_hash") or "")
            except (ValueError, RecursionError, AttributeError):
                return await refuse(400, "That is not a JSON object.")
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

    def _count_upload(self, size: int, browser: str | None, limits: Limits) -> bool:
        """False if there is no room for it."""
        if self._day != date.today():
            self._day, self._uploaded = date.today(), Counter()
        room = min(
            limits.own_daily_upload_bytes - self._uploaded[browser], limits.daily_upload_bytes - self._uploaded.total()
        )
        if size <= room:
            self._uploaded[browser] += size
        return size <= room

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
