"""What every tab is built from: escaped HTML views, and event handlers that are not an API."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from pathlib import Path
from types import MethodType
from typing import Any

import gradio as gr
from jinja2 import Environment, PackageLoader, StrictUndefined

from quantui.core.paths import bundled
from quantui.core.progress import Progress
from quantui.core.units import format_duration, format_size
from quantui.engine.reply import DEFAULT_CONTEXT
from quantui.formats.registry import DEFAULT_FORMAT, FORMATS
from quantui.methods.registry import METHODS
from quantui.results import search_text

METHOD_NAMES = {name: method.label[0].upper() + method.label[1:] for name, method in METHODS.items()}
_CONTEXTS = [2**power for power in range(9, 18)]

Form = dict[Any, Any]
"""Fields and their values, as Gradio gives them to a handler whose inputs are a set."""


def _axis_top(largest: float) -> float:
    """The first round number that is at least as large."""
    power = 10 ** math.floor(math.log10(largest or 0.01))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= largest)


# Every name, log and reply reaches the page through these templates. Gradio's Markdown, Chatbot and toasts would
# render markup in them. They know a `Caller` as `visitor`, since Jinja reserves the name `caller`.
_TEMPLATES = Environment(
    loader=PackageLoader("quantui.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(formats=FORMATS, default_format=DEFAULT_FORMAT, search_text=search_text)
_TEMPLATES.filters.update(
    size=format_size,
    duration=format_duration,
    steps=Progress.steps_done,
    count_of=lambda number: f"{number / 1e9:.1f} billion" if number >= 1e9 else f"{number / 1e6:.3g} million",
    brief=lambda number: f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.0f}M",
    rough=lambda number: f"{float(f'{number:.2g}'):,g}",
    share=lambda number: f"{100 * number:.3g}%",
    axis_top=_axis_top,
    leaf=lambda source: Path(source).name if Path(source).is_absolute() else source,
    commas="{:,}".format,
    method=lambda method: METHOD_NAMES.get(method, method),
    when=lambda moment: time.strftime("%d %b %Y, %H:%M", time.localtime(moment)),
)

# A <button data-event="chat" value="x"> in a view fires that view's `chat` event, carrying x. Gradio learns a view's
# events from the quoted names in its script.
_FORWARD_BUTTONS = """
const events = %s;
element.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-event]");
    if (events.includes(button?.dataset.event)) trigger(button.dataset.event, { value: button.value });
});
"""


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def script(name: str) -> str:
    return (bundled("assets") / "scripts" / f"{name}.js").read_text(encoding="utf-8")


def function(name: str, member: str, *settings: object) -> str:
    """For an event's `js`. The script gives an object, whose member makes the function from these settings."""
    return f"(...values) => (\n{script(name)}).{member}(...{json.dumps(settings)})(...values)"


def notice(error: Exception | str) -> str:
    return render("notice", message=str(error))


def heading(title: str, text: str) -> None:
    view(render("heading", title=title, text=text))


def view(
    html: str = "",
    elem_id: str | None = None,
    events: Sequence[str] = (),
    script: str = "",
    **options: Any,
) -> gr.HTML:
    script = _FORWARD_BUTTONS % json.dumps(events) + script
    return gr.HTML(html, elem_id=elem_id, elem_classes="view", apply_default_css=False, js_on_load=script, **options)


def on(events: Any, handler: Callable[..., Any] | None, inputs: Any = None, outputs: Any = None, **options: Any) -> Any:
    """Attach a handler that only the page calls, and that never waits behind another visitor's call."""
    options |= {"api_visibility": "private", "show_progress": "hidden", "concurrency_limit": None}
    # Even hidden, each event's progress would be sent to every field that any event has changed, which slows the page.
    options["show_progress_on"] = []
    if isinstance(events, list):
        # Gradio gives a view's own events as partial functions, yet takes only methods here.
        methods: list[Any] = [
            MethodType(each.func, *each.args) if isinstance(each, partial) else each for each in events
        ]
        return gr.on(methods, handler, inputs, outputs, **options)
    return events(handler, inputs, outputs, **options)


def button_value(event: gr.EventData) -> str:
    return event.value


def one_at_a_time(handler: Callable[..., Iterator[Form]]) -> Callable[..., Iterator[Form]]:
    """Drops a window's call while its last one runs, which Gradio fails to do for two that come close together.

    The handler's last argument is the request.
    """
    running: dict[str, object] = {}

    @wraps(handler)
    def guarded(*arguments: Any) -> Iterator[Form]:
        window, call = arguments[-1].session_hash, object()
        if running.setdefault(window, call) is not call:
            yield gr.skip()
            return
        try:
            yield from handler(*arguments)
        finally:
            del running[window]

    return guarded


def show_changes(events: Any, fold: gr.Accordion, fields: Sequence[Any]) -> None:
    """A closed fold says how many of its fields were changed, perhaps days ago."""
    count = function("fold", "label", fold.label, [field.value for field in fields])
    on(events, None, list(fields), fold, js=count, trigger_mode="multiple")


def line(label: str, info: str, placeholder: str, **options: Any) -> gr.Textbox:
    return gr.Textbox(label=label, info=info, placeholder=placeholder, max_lines=1, **options)


def segments(choices: list[Any], label: str, info: str | None = None) -> gr.Radio:
    """A radio group drawn as one strip, with its first choice taken."""
    first = choices[0][1] if isinstance(choices[0], tuple) else choices[0]
    return gr.Radio(choices, value=first, label=label, info=info, elem_classes="segments")


def context_field(label: str) -> gr.Dropdown:
    choices = [(f"{tokens:,} tokens", tokens) for tokens in _CONTEXTS]
    return gr.Dropdown(choices, value=DEFAULT_CONTEXT, label=label, filterable=False, elem_classes="context")
