"""What a model's worker process does: load it, then run the scheduler between messages."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from quantui.backends.footprint import IMPORT_BYTES, chat_bytes
from quantui.hardware.memory import available_memory
from quantui.models.spec import model_spec
from quantui.planning.resources import chat_gpus
from quantui.server.orders import MAX_RUNNING, Loaded, Loading, ModelOptions, Order
from quantui.sources.source import Source, inspect_source

if TYPE_CHECKING:
    from quantui.server.scheduler import Prepared, Scheduler

_KEEP_CACHES_SECONDS = 300
_SHARE_FOR_CACHES = 0.8
_TOKENIZING_THREADS = 4

_Inbox = queue.SimpleQueue[tuple[int, "Order | Prepared | None"] | None]
"""A request's order, the same once it is tokenized, or None to withdraw it. None alone ends the worker."""


def work(connection: Connection, options: ModelOptions) -> None:
    inbox = _Inbox()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    # A wrong name is refused without waiting for torch.
    inspect_source(options.model, options.revision, trust_remote_code=options.trust_remote_code)
    free = available_memory()
    from quantui.engine.generation import Setup
    from quantui.engine.model import open_model
    from quantui.server.scheduler import Scheduler

    checkpoint, decoder, backend, context = open_model(
        **vars(options), on_step=lambda done, total: connection.send(Loading(done, total))
    )
    slots = count_slots(checkpoint.source, backend, context, free)
    scheduler = Scheduler(Setup(checkpoint, backend, context), decoder, slots)
    with suppress(ConnectionError):  # The server has ended.
        connection.send(Loaded(backend, context, slots))
        _answer(connection, inbox, scheduler)


def count_slots(source: Source, backend: str, context: int, free_before_loading: int) -> int:
    """As many as could all fill their contexts."""
    empty, full = (chat_bytes(model_spec(source), None, length, backend) for length in (0, context))
    room = free_before_loading - IMPORT_BYTES - source.weight_bytes
    if backend == "cuda":
        room = min((gpu.free_bytes for gpu in chat_gpus()), default=0)
    return max(1, min(MAX_RUNNING, int(_SHARE_FOR_CACHES * room / max(1, full - empty))))


def _listen(connection: Connection, inbox: _Inbox) -> None:
    """On a thread of its own, so that the server never waits for a pass to end."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv())
    inbox.put(None)


def _answer(connection: Connection, inbox: _Inbox, scheduler: Scheduler) -> None:
    # A long prompt takes seconds to tokenize, and no other request should wait for that.
    tokenizing, unready = ThreadPoolExecutor(_TOKENIZING_THREADS), set[int]()

    def prepare(request: int, order: Order) -> None:
        if request in unready:
            inbox.put((request, scheduler.prepare(request, order)))

    while True:
        if scheduler.busy:
            connection.send(scheduler.run_pass())
        try:
            messages = [] if scheduler.busy else [inbox.get(timeout=_KEEP_CACHES_SECONDS)]
        except queue.Empty:
            scheduler.release_caches()
            continue
        for message in messages + [inbox.get() for _ in range(inbox.qsize())]:
            if message is None:
                return
            request, order = message
            if order is None:
                unready.discard(request)
                scheduler.withdraw(request)
            elif isinstance(order, Order):
                unready.add(request)
                tokenizing.submit(prepare, request, order)
            elif request in unready:
                unready.remove(request)
                connection.send(scheduler.submit(request, order))
