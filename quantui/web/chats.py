"""Each window's conversation and batch. The latest stay in memory, for exports and for coming back to."""

import secrets
import threading
from dataclasses import dataclass, field

from quantui.jobs.caller import Caller
from quantui.jobs.conversation import Run, Turn
from quantui.jobs.prompts import Prompts
from quantui.web.visitor import Visitor

_KEPT = 100
_kept: dict[str, "Chat"] = {}
_lock = threading.Lock()


@dataclass
class Chat:
    id: str = ""
    owner: str = ""
    turns: list[Turn] = field(default_factory=list)
    run: Run | None = None
    batch: Run | None = None
    prompts: Prompts | None = None
    coloured: bool = False
    paired: bool = False
    """Whether the models are the user's choice, and so must not follow the newest result."""
    send_on_arrival: bool = False

    @property
    def busy(self) -> bool:
        return self.run is not None and not self.run.finished.is_set()

    def stop(self) -> None:
        if self.run:
            self.run.stop.set()

    def stop_batch(self) -> None:
        if self.batch:
            self.batch.stop.set()

    def keep(self, owner: str) -> None:
        with _lock:
            self.id, self.owner = self.id or secrets.token_urlsafe(), owner
            _kept.pop(self.id, None)
            _kept[self.id] = self
            if len(_kept) > _KEPT:
                del _kept[next(iter(_kept))]


def kept_chats(owner: str) -> list[Chat]:
    """The latest first."""
    with _lock:
        return [chat for chat in reversed(_kept.values()) if chat.owner == owner]


def caller_of(visitor: Visitor) -> Caller:
    return Caller(visitor.owner, visitor.hub_token, visitor.limits)
