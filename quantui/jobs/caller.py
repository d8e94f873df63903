"""Who a chat or a task is for."""

from dataclasses import dataclass, field

from quantui.jobs.preflight import Limits
from quantui.jobs.store import LOCAL_OWNER


@dataclass(frozen=True)
class Caller:
    owner: str = LOCAL_OWNER
    token: str | None = field(default=None, repr=False)
    """For the Hub. None takes this machine's login, and an empty one takes none."""
    limits: Limits | None = None
