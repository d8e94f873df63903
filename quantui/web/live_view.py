"""What the server says about some fields, shown only while they hold what it was asked about."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gradio as gr

from quantui.web.parts import Form, function, on


class LiveView:
    """The browser decides what to show, since only it knows what was changed while the server worked."""

    def __init__(self, about: Sequence[Any], unknown: Form, outdated: Form | None = None) -> None:
        """`unknown` is shown when there is no answer, and `outdated` when there is one for the same `about[0]`."""
        self._about, self._views = list(about), list(unknown)
        self._carrier = gr.Textbox("", visible="hidden", container=False)
        fallbacks = self._updates(unknown), self._updates(unknown if outdated is None else outdated)
        show = function("live_view", "show", self._carrier._id, len(about), *fallbacks)
        changes = [field.change for field in (self._carrier, *about)]
        on(changes, None, [self._carrier, *about], self._views, js=show, trigger_mode="multiple")

    def ask(self, events: Any, handler: Callable[[Form, gr.Request], Iterator[Form]], also: Iterable[Any] = ()) -> Any:
        """`handler` is given the fields, and those in `also`. It yields what the views show."""
        inputs = sorted({self._carrier, *self._about, *also}, key=lambda field: field._id)  # As Gradio orders a set.

        def answer(form: Form, request: gr.Request) -> Iterator[str]:
            stamp = json.loads(form[self._carrier])
            for shown in handler(form, request):
                yield json.dumps({"stamp": stamp, "updates": self._updates(shown)})

        places = inputs.index(self._carrier), [inputs.index(field) for field in self._about]
        stamped = function("live_view", "ask", len(inputs), *places)
        # Gradio runs an event's handlers in turn, so the server's would hold up those that take old answers away.
        noted = on(events, None, js="() => {}", trigger_mode="multiple")
        return on(noted.then, answer, set(inputs), self._carrier, js=stamped, trigger_mode="always_last")

    def _updates(self, shown: Form) -> list[Any]:
        return [shown.get(view, gr.skip()) for view in self._views]
