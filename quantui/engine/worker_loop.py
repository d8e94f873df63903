"""A worker process with its model loaded: runs the scheduler between the parent's messages."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from quantui.core.child import for_user
from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import pictures_in
from quantui.engine.processor import Processor
from quantui.engine.queries import Query
from quantui.engine.request import Event, Request
from quantui.engine.scheduler import Events, Scheduler
from quantui.engine.sequence import sequences_of

_KEEP_CACHES_SECONDS = 300
_TOKENIZING_THREADS, _PICTURE_THREADS = 4, 2


class WorkerLoop:
    """A message is the name of one of its methods, and the arguments."""

    def __init__(self, connection: Connection, processor: Processor, scheduler: Scheduler, memory_remedy: str) -> None:
        self._connection, self._processor, self._scheduler = connection, processor, scheduler
        self._memory_remedy = memory_remedy
        self._inbox = queue.SimpleQueue[tuple[Any, ...] | None]()
        # A long prompt takes seconds to tokenize, and no other request should wait for that.
        self._tokenizers, self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS), set[int]()
        self._for_pictures = ThreadPoolExecutor(_PICTURE_THREADS)  # The vision tower takes longer still.
        self._holds_chat = False

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            while self._scheduler.busy and self._inbox.empty():
                self._send(self._scheduler.step())
            try:
                message = self._inbox.get(timeout=_KEEP_CACHES_SECONDS)
            except queue.Empty:
                self._scheduler.release_caches(keep=int(self._holds_chat))
                continue
            if message is None:
                return
            getattr(self, message[0])(*message[1:])

    def submit(self, request_id: int, request: Request | Query) -> None:
        self._holds_chat |= isinstance(request, Request) and request.one_cache
        self._tokenizing.add(request_id)
        self._tokenizers.submit(self._tokenize, request_id, request)

    def tokenized(self, request_id: int, verdict: Event, sequences: list[Any]) -> None:
        if request_id in self._tokenizing:
            self._tokenizing.remove(request_id)
            self._scheduler.add(sequences)
            self._send([(request_id, verdict)])

    def resume(self, request_id: int) -> None:
        self._scheduler.resume(request_id)

    def abort(self, request_id: int) -> None:
        self._tokenizing.discard(request_id)
        self._scheduler.abort(request_id)

    def _tokenize(self, request_id: int, request: Request | Query, with_pictures: bool = False) -> None:
        if request_id not in self._tokenizing:
            return
        try:
            if isinstance(request, Query):
                self._inbox.put(("tokenized", request_id, request.answer(self._processor), []))
            elif not with_pictures and request.chat and pictures_in(request.chat.messages):
                self._for_pictures.submit(self._tokenize, request_id, request, with_pictures=True)
            else:
                self._inbox.put(("tokenized", request_id, *sequences_of(self._processor, request_id, request)))
        except Exception as error:
            self._inbox.put(("tokenized", request_id, error, []))

    def _listen(self) -> None:
        """On a thread of its own, so that the parent never waits for a pass to end."""
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._connection.recv())
        self._inbox.put(None)

    def _send(self, events: Events) -> None:
        if not events:
            return
        vram = None
        if self._processor.backend == "cuda" and not self._scheduler.busy:  # Asking is too slow for every token.
            vram = sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
        self._connection.send(([(request_id, self._for_user(event)) for request_id, event in events], vram))

    def _for_user(self, event: Event) -> Event:
        if isinstance(event, QuantUIError) or not isinstance(event, Exception):
            return event
        return for_user(event, self._memory_remedy)
