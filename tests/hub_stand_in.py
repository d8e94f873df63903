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
        models = {
            name: folder for name, folder in self.server.models.items() if self.server.private.get(name, token) == token
        }
        if url.path == "/api/models":
            query = parse_qs(url.query).get("search", [""])[0].lower()
            found = [{"id": name, "downloads": 7, "gated": False} for name in models if query in name.lower()]
            return self.answer(200, {}, json.dumps(found).encode())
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

    def describe(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        siblings = [{"rfilename": path.relative_to(folder).as_posix(), "size": path.stat().st_size} for path in files]
        self.answer(200, {}, json.dumps({"id": name, "sha": self.commit, "siblings": siblings}).encode())

    def send_file(self, folder, file):
        if not (folder / file).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        body = (folder / file).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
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
