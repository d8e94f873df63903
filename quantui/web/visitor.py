"""Who is asking: whose jobs and results they see, their Hub token, and the limits that they are held to."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field

import gradio as gr
from starlette.requests import Request
from starlette.responses import Response

from quantui.core import paths
from quantui.jobs.caller import Caller
from quantui.jobs.forms import Forms, RememberedForms, StoredForms
from quantui.jobs.owners import LOCAL_OWNER
from quantui.jobs.preflight import Limits
from quantui.web.uploads import without_upload_folders

COOKIE = "quantui-visitor"
WINDOW = "quantui.window"
"""The key, in a request's scope, of the secret that Gradio gave the window that sent it."""
_COOKIE_SECONDS = 30 * 86_400
_FOLDERS = re.compile(r"""(?<![\w:/.<-])(?:[A-Za-z]:)?[/\\](?:[^\s/\\'"]+[/\\])+""")


@dataclass(frozen=True)
class Visitor:
    owner: str
    token: str | None = field(default=None, repr=False)
    """The Hub token that they gave the page."""
    limits: Limits | None = None
    """None unless the app is public."""

    @property
    def public(self) -> bool:
        return self.limits is not None

    @property
    def hub_token(self) -> str | None:
        """For `using_token` and `add_job`. A public app never lends out the login of its machine."""
        return self.token or ("" if self.public else None)

    @property
    def caller(self) -> Caller:
        return Caller(self.owner, self.hub_token, self.limits)

    def shown(self, text: str) -> str:
        """A message or a log as they may read it. In a public app, only the last part of each path is left."""
        text = without_upload_folders(text)
        return _FOLDERS.sub("", text.replace(str(paths.home()), "/state/quantui")) if self.public else text


class Visitors:
    """One app's visitors. Their tokens are kept here, in memory, and nowhere else."""

    def __init__(self, limits: Limits | None) -> None:
        self.limits = limits
        self.tokens: dict[str, str] = {}
        self.forms: Forms = RememberedForms() if limits else StoredForms()


def visitors_of(request: gr.Request | Request) -> Visitors:
    visitors: Visitors = _http(request).app.state.visitors
    return visitors


def visitor_of(request: gr.Request | Request) -> Visitor:
    """Unless the app is public, everyone who gets in is the machine's own user, with or without a login."""
    http, visitors = _http(request), visitors_of(request)
    owner = LOCAL_OWNER
    if visitors.limits:
        # A browser that refuses the cookie is known only until it reloads.
        secret = http.cookies.get(COOKIE) or http.scope.get(WINDOW) or secrets.token_urlsafe()
        owner = "visitor-" + hashlib.sha256(secret.encode()).hexdigest()[:32]  # Job files hold this, not the secret.
    return Visitor(owner, visitors.tokens.get(owner), visitors.limits)


def keep_token(request: gr.Request, token: str) -> None:
    """An empty one forgets it."""
    tokens, owner = visitors_of(request).tokens, visitor_of(request).owner
    tokens.pop(owner, None)
    if token:
        tokens[owner] = token


def introduce(request: Request, response: Response) -> None:
    """Give a new browser the secret that it will be known by."""
    if COOKIE not in request.cookies:
        # In another site's frame, as on a Space's page, browsers keep only partitioned cookies.
        framed = request.headers.get("sec-fetch-dest") == "iframe"
        scope = "SameSite=None; Secure; Partitioned" if framed else "SameSite=Lax"
        cookie = f"{COOKIE}={secrets.token_urlsafe()}; Max-Age={_COOKIE_SECONDS}; Path=/; HttpOnly; {scope}"
        response.headers.append("set-cookie", cookie)


def _http(request: gr.Request | Request) -> Request:
    http = request if isinstance(request, Request) else request.request
    assert http is not None
    return http
