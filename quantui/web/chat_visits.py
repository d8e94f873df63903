"""In a public app, what a visitor typed into Chat goes when the visit ends."""

import threading
import time

import gradio as gr

from quantui.jobs.chat_store import BATCHES, CONVERSATIONS
from quantui.web.parts import on, view
from quantui.web.visitor import Visitors, caller_of, visitors_of

SETTINGS_FORM, MESSAGE_FORM, BATCH_FORM = "chat", "chat-message", "chat-batch"
ABSENT_SECONDS = 600
"""Long enough for a reload, or for a phone's browser that sleeps during a call."""
_STAY = 'setInterval(() => trigger("stay"), 60_000);'


class Visits:
    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}
        self._lock = threading.Lock()

    def follow_windows(self) -> None:
        """Have each open window report in. Call it outside the tabs, which are drawn only once opened."""
        on(view(script=_STAY).stay, self.note)

    def note(self, request: gr.Request) -> None:
        caller = caller_of(request)
        if caller.public:
            with self._lock:
                if not self._last_seen:
                    threading.Thread(target=self._end_in_turn, args=[visitors_of(request)], daemon=True).start()
                self._last_seen[caller.owner] = time.monotonic()

    def _end_in_turn(self, visitors: Visitors) -> None:
        while True:
            with self._lock:
                for owner, seen in list(self._last_seen.items()):
                    if time.monotonic() - seen >= ABSENT_SECONDS:
                        del self._last_seen[owner]
                        _end(owner, visitors)
                if not self._last_seen:
                    return
            time.sleep(1)


def _end(owner: str, visitors: Visitors) -> None:
    for store in (CONVERSATIONS, BATCHES):
        store.forget(owner)
    for form in (SETTINGS_FORM, MESSAGE_FORM, BATCH_FORM):
        visitors.forms.write(owner, form, {})


VISITS = Visits()
