"""A loopback server that answers the Hub routes that QuantUI uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"
_ROUTE = re.compile(r"/(api/models/)?([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+))?/?(.*)")


def commit_of(revision):
    return COMMIT if revision == "main" else hashlib.sha1(revision.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, self.commit = urlsplit(self.path), COMMIT
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        self.server.tokens_seen.append(token)
        self.server.on_request(self)
        if self.server.limited(self):
            return self.answer(429, {"RateLimit": '"api";r=0;t=1'})
        models = {
            name: folder for name, folder in self.server.models.items() if self.server.private.get(name, token) == token
        }
        if url.path == "/api/models":
            return self.search(models, {key: value for key, (value, *_) in parse_qs(url.query).items()})
        if url.path == "/xet-read-token":
            grant = {"accessToken": "xet", "exp": 1 << 40, "casUrl": self.server.xet_store}
            return self.answer(200, {}, json.dumps(grant).encode())
        route = _ROUTE.fullmatch(url.path)
        api, name, revision, file = (part and unquote(part) for part in route.groups()) if route else (None,) * 4
        if name == "owner/gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if name not in models:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        for own, folder in {"main": models[name], **self.server.revisions.get(name, {})}.items():
            if (revision or "main") in (own, commit_of(own)):
                self.commit = commit_of(own)
                return self.describe(name, folder) if api else self.send_file(folder, file)
        return self.answer(404, {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def search(self, models, query):
        tasks = {name: self.server.tasks.get(name, "text-generation") for name in models}
        named = (name for name in models if query.get("search", "").lower() in name.lower())
        found = [name for name in named if query.get("pipeline_tag") in (None, tasks[name])]
        self.answer(200, {}, json.dumps([{"id": name, "downloads": 7, "gated": False} for name in found]).encode())

    def describe(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        siblings = [{"rfilename": path.relative_to(folder).as_posix(), "size": path.stat().st_size} for path in files]
        self.answer(200, {}, json.dumps({"id": name, "sha": self.commit, "siblings": siblings}).encode())

    def send_file(self, folder, file):
        if not (folder / file).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        body = (folder / file).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if file in self.server.xet_hashes:
            headers["X-Xet-Hash"] = self.server.xet_hashes[file]
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/xet-read-token"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if self.command == "GET" and not (wanted and wanted[2]):
            self.server.downloads.append(file)
        if wanted:
            first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            body = body[first : last + 1]
        if self.command == "GET":
            self.server.sent[file] = self.server.sent.get(file, 0) + len(body)
            return self.answer(
                206 if wanted else 200, headers, body, next(self.server.allowances.get(file, iter(())), None)
            )
        return self.answer(200, headers, body)

    def answer(self, status, headers, body=b"", allowance=None):
        self.send_response(status)
        for key, value in {**headers, "X-Repo-Commit": self.commit, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:allowance])

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        """Each name's folder."""
        self.revisions = {}
        """For a name, the folder of each branch but `main`."""
        self.private = {}
        """For a name, the one token that may read it."""
        self.downloads = []
        """The files that were fetched to their end."""
        self.sent = {}
        """How many bytes of each file were asked for."""
        self.allowances = {}
        """For a file, an iterator over how many bytes each reply gets before its connection drops."""
        self.tasks = {}
        """A name's pipeline tag, unless it is text-generation."""
        self.xet_store, self.xet_hashes = None, {}
        """The address of Xet's storage, and the hash there of each file that it holds."""
        self.limited = lambda request: False
        """Whether a request is over the rate limit, which ends a second later."""
        self.tokens_seen = []
        self.on_request = lambda request: None

    def handle_error(self, request, address):
        """A client that hangs up is no news."""


@contextmanager
def serve_hub():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
