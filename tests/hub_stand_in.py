"""A loopback server that answers the few Hub routes that a model download uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0de"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.match(r"/(api/models/)?([^/]+/[^/?]+)(?:/(?:resolve|revision)/([^/?]+))?/?([^?]*)", self.path)
        api, name, revision, file = route.groups() if route else (None,) * 4
        folder = self.server.models.get(name)
        if name == "owner/gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        elif folder is None:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", COMMIT):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif api:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            self.answer(200, {}, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif not (folder / file).is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            body = (folder / file).read_bytes()
            headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.answer(206, headers, body[int(wanted[1]) : int(wanted[2]) + 1])
            else:
                if self.command == "GET":
                    self.server.downloads.append(file)
                self.answer(200, headers, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serve_hub():
    """`models` maps names to folders, and `downloads` lists the files that were fetched whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.downloads = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
