"""Replies as HTML. Another process parses them, since a lexer's regex can run for ever and no thread can end it."""

import json
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from markupsafe import Markup

from quantui.jobs.sharing import PAGE_HELPERS

MAX_CHARACTERS = 200_000
_SECONDS = 3.0
_LEAST_BLAMED = 200  # Other replies begin as a shorter one does, and the machine may only have stalled.
_PLAIN = Markup('<p class="unformatted">{}</p>')


class Renderer:
    def __init__(self, seconds: float = _SECONDS) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._too_slow = deque[str](maxlen=64)

    def __call__(self, text: str, language: str | None = None) -> Markup:
        """With a `language`, all of it is code. What is too long or too slow to parse is shown as it is."""
        html = None
        with self._lock:
            # A reply that goes on growing would be as slow each time.
            if len(text) <= MAX_CHARACTERS and not text.startswith(tuple(self._too_slow)):
                html = self._ask(text, language)
        return _PLAIN.format(text) if html is None else Markup(html)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            PAGE_HELPERS.discard(process.pid)
            process.kill()
            process.communicate()

    def _ask(self, text: str, language: str | None) -> str | None:
        with suppress(OSError, ValueError):
            process = self._running()
            assert process.stdin and process.stdout
            print(json.dumps([text, language]), file=process.stdin, flush=True)
            html: str | None = json.loads(process.stdout.readline())
            return html
        if len(text) >= _LEAST_BLAMED:
            self._too_slow.append(text)
        self.close()
        return None

    def _running(self) -> "subprocess.Popen[str]":
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", str(Path(__file__).with_name("markdown_worker.py")), str(self._seconds)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            PAGE_HELPERS.add(self._process.pid)
        return self._process


_RENDERER = Renderer()
_remembered = lru_cache(1024)(_RENDERER)
_passing = lru_cache(16)(_RENDERER)


def markdown(text: str, language: str | None = None, growing: bool = False) -> Markup:
    """The drafts of a `growing` reply are kept apart, or they would push the finished ones out of the cache."""
    return (_passing if growing else _remembered)(text, language) if text else Markup()
