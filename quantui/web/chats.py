"""The conversation or the batch that a window has open, and what the two share: a list, Stop and redrawing."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from quantui.core.errors import QuantUIError
from quantui.jobs.caller import Caller
from quantui.jobs.chat_store import ChatStore, SavedChat
from quantui.jobs.chat_summary import matching
from quantui.web.chat_uploads import Attachment
from quantui.web.chat_visits import VISITS
from quantui.web.markdown import markdown
from quantui.web.parts import Form, on, render, script, view
from quantui.web.visitor import caller_of

_LIST_EVENTS = ("open", "confirm", "remove", "retitle", "rename")
_POLL_SECONDS = 0.05
_DRAWING_SHARE = 0.15  # Of the time: a long conversation is drawn less often, so as not to slow the models.
# The view's script stores the id, for this window alone.
_RECALL = """() => { try { return sessionStorage.getItem("quantui-%s") ?? ""; } catch { return ""; } }"""


@dataclass
class PaneState:
    """What one window shows."""

    chat: SavedChat | None = None
    restored: bool = False
    listing: bool = False
    """Whether the list has the place of the conversation, on a screen too narrow for both."""
    query: str = ""
    coloured: bool = False
    wants_colours: bool = False
    """Whether to ask the models for the disagreement that is missing, once they are free."""
    deleting: str = ""
    """The id of the saved one whose deletion is being asked about."""
    renaming: str = ""
    editing: str = ""
    """The id of a turn."""
    attached: list[Attachment] = field(default_factory=list)
    queued: str = ""
    """A message to send as soon as the tab has opened."""
    error: str = ""
    aside: str = ""
    follower: object = None
    """The latest of the window's events. Only that one goes on redrawing."""

    @property
    def busy(self) -> bool:
        return bool(self.chat and self.chat.busy)


@dataclass(frozen=True)
class PaneEvent:
    """One event of one window."""

    form: Form
    carried: dict[str, Any]
    """By the button or the form of the view that sent it."""
    showing: PaneState
    caller: Caller

    @property
    def value(self) -> str:
        return str(self.carried.get("value", ""))

    def items(self, name: str) -> list[Any]:
        return items if isinstance(items := self.carried.get(name), list) else []

    def typed(self, name: str) -> list[str]:
        """The text of each of the form's fields of this name."""
        return [*map(str, self.items(name))]


Action = Callable[[PaneEvent], Form | None]
"""May return new values for fields. What it raises is shown."""


def patched_view(elem_id: str, events: Iterable[str], *scripts: str, **settings: object) -> gr.HTML:
    """Its script draws it. Gradio's own drawing would close folds, and lose the selection in a growing reply."""
    source = "\n".join([f"const settings = {json.dumps(settings)};", *map(script, ("chat_patch", "chat", *scripts))])
    return view("", elem_id, [*events], source, html_template="")


def library_view(elem_id: str, *events: str) -> gr.HTML:
    return patched_view(elem_id, [*_LIST_EVENTS, *events])


class Pane:
    """One of `store`'s chats in `view`, by the template `name`, and all of them in `library`, by `name`_library."""

    def __init__(
        self,
        page: gr.Blocks,
        name: str,
        store: ChatStore,
        view: gr.HTML,
        library: gr.HTML,
        values: Callable[[PaneState], dict[str, Any]],
        redraw_seconds: float,
    ) -> None:
        self._name, self._store, self._values, self._redraw_seconds = name, store, values, redraw_seconds
        self._showing = gr.State(PaneState())
        self._open_id = gr.Textbox(visible=False)
        """Held by the browser, so that it outlasts the app."""
        self.view, self.library = view, library
        self.when_idle: Callable[[PaneEvent], None] = lambda call: None
        """May start more work."""
        self.recalled = on(page.load, None, outputs=self._open_id, js=_RECALL % name)

    def attach(self, start: gr.Button, stop: gr.Button) -> None:
        """`start` is offered while the chat is idle, and `stop` while it is busy."""
        self._start, self._stop = start, stop
        self.on(stop.click, _stop)
        self.on(self.library.confirm, lambda call: setattr(call.showing, "deleting", call.value))
        self.on(self.library.remove, self._delete)
        self.on(self.library.retitle, lambda call: setattr(call.showing, "renaming", call.value))
        self.on(self.library.rename, self._rename)

    def on(
        self,
        events: Any,
        action: Action,
        reads: Iterable[Any] = (),
        writes: Iterable[Any] = (),
        trigger_mode: str = "multiple",
    ) -> None:
        """Act, then redraw for as long as the chat is busy."""

        def handle(form: Form, event: gr.EventData, request: gr.Request) -> Iterator[Form]:
            call, changes = self.call(form, event, request), None
            try:
                changes = action(call)
            except QuantUIError as error:
                call.showing.error = str(error)
            yield from self._follow(call, changes or {})

        outputs = [self.view, self.library, self._open_id, self._start, self._stop, *writes]
        on(events, handle, {*self.inputs, *reads}, outputs, trigger_mode=trigger_mode)

    @property
    def inputs(self) -> set[Any]:
        return {self._showing, self._open_id}

    def call(self, form: Form, event: gr.EventData, request: gr.Request) -> PaneEvent:
        VISITS.note(request)
        showing = form[self._showing]
        showing.error = showing.aside = showing.deleting = showing.renaming = ""
        carried = event._data if isinstance(event._data, dict) else {}  # Gradio's own events carry none.
        call = PaneEvent(form, carried, showing, caller_of(request))
        if not showing.restored:
            try:
                showing.chat = self._store.find(form[self._open_id] or "", call.caller)
            except QuantUIError as error:
                showing.error = str(error)
            showing.restored = True
        elif showing.chat:
            self._store.refresh(showing.chat)
            if showing.chat.deleted:
                showing.chat, showing.aside = None, "What this window had open has been deleted."
        return call

    def open(self, call: PaneEvent) -> SavedChat:
        call.showing.listing = False
        chat = self._store.find(call.value, call.caller)
        if chat is None:
            raise QuantUIError("That has been deleted. Choose another from the list.")
        call.showing.chat = chat
        return chat

    def _delete(self, call: PaneEvent) -> None:
        self._store.delete(call.value, call.caller)
        if call.showing.chat and call.showing.chat.deleted:
            call.showing.chat = None

    def _rename(self, call: PaneEvent) -> None:
        self._store.rename(call.value, "".join(call.typed("title")), call.caller)

    def _follow(self, call: PaneEvent, changes: Form) -> Iterator[Form]:
        showing = call.showing
        last, listed = "", self._listed(call)
        showing.follower = call
        while showing.follower is call:
            if not showing.busy:
                self.when_idle(call)
                if not showing.busy:
                    break
            began, drawn = time.monotonic(), self._drawn(call)
            due = began + max(self._redraw_seconds, min(2, (time.monotonic() - began) / _DRAWING_SHARE))
            # An unchanged page is still answered, which is how a closed one is noticed. The rest is set each time,
            # since Gradio's client patches the last update in place, and a busy page may not have applied it yet.
            yield drawn | listed | ({self.view: gr.skip()} if drawn[self.view] == last else {}) | changes
            last, changes = drawn[self.view], {}
            while showing.busy and time.monotonic() < due:
                time.sleep(_POLL_SECONDS)
        # Also when a later event has taken over, in case this one's last drawing reached the page after that one's.
        yield self._drawn(call) | self._listed(call) | changes

    def _drawn(self, call: PaneEvent) -> Form:
        showing = call.showing
        chat, busy = showing.chat, showing.busy
        return {
            self.view: _html(self._name, call, chat=chat, busy=busy, markdown=markdown, **self._values(showing)),
            self._open_id: chat.id if chat else "",
            self._start: gr.update(interactive=not busy),
            self._stop: gr.update(interactive=busy),
        }

    def _listed(self, call: PaneEvent) -> Form:
        entries = matching(self._store.entries(call.caller), call.showing.query)
        return {self.library: _html(f"{self._name}_library", call, entries=entries)}


def _html(template: str, call: PaneEvent, **values: object) -> str:
    html = render(template, showing=call.showing, visitor=call.caller, shown=call.caller.shown, **values)
    return html.encode(errors="replace").decode()  # Half an emoji would fail the whole answer.


def _stop(call: PaneEvent) -> None:
    call.showing.wants_colours = False
    if call.showing.chat:
        call.showing.chat.stop()
