"""The chat models that are in memory, and which of them must make way."""

import threading
from collections.abc import Callable, Collection

from quantui.core.errors import QuantUIError
from quantui.hardware.memory import available_memory
from quantui.jobs.caller import Caller
from quantui.jobs.chat_worker import ChatModel, ChatWorker

MAX_LOADED = 4
"""Of all visitors together. None shares a worker with another, since one may read models that another may not."""


class ChatWorkers:
    def __init__(self) -> None:
        self._held: dict[tuple[str, ChatModel], ChatWorker] = {}
        """The longest unused first."""
        self._lock = threading.RLock()

    def get(self, model: ChatModel, caller: Caller) -> ChatWorker:
        with self._lock:
            worker = self._held.pop((caller.owner, model), None)
            if worker is None or not worker.alive:
                try:
                    worker = ChatWorker(model, caller)
                except OSError as error:
                    raise QuantUIError(
                        f"The model's process could not start ({error.strerror}). Close other programs."
                    ) from error
            self._held[caller.owner, model] = worker
            while len(self._held) > MAX_LOADED:
                self._held.pop(next(iter(self._held))).unload()
            return worker

    def holds(self, model: ChatModel, owner: str) -> bool:
        worker = self._held.get((owner, model))
        return worker is not None and worker.in_memory

    def free_bytes(self) -> int:
        """With every model unloaded."""
        with self._lock:
            return available_memory() + sum(each.memory.private for each in self._held.values() if each.in_memory)

    def make_room(self, wanted: Collection[ChatWorker], needed: int) -> None:
        with self._lock:
            free = self.free_bytes()
            others = [key for key, worker in self._held.items() if worker.in_memory and worker not in wanted]
            while others and needed + sum(self._held[key].needs(threading.Event()) for key in others) > free:
                self._held.pop(others.pop(0)).unload()

    def unload(self, owner: str, unwanted: Callable[[ChatModel], bool]) -> None:
        with self._lock:
            for key in [key for key in self._held if key[0] == owner and unwanted(key[1])]:
                self._held.pop(key).unload()
