"""Models: every result by its original, and one result's report, with what can be done to it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gradio as gr

from quantui.core.errors import QuantUIError
from quantui.jobs.caller import Caller
from quantui.jobs.chat import ChatService
from quantui.jobs.results import (
    ListedModel,
    Missing,
    delete_result,
    find_result,
    list_entries,
    require_result,
    require_whole,
)
from quantui.jobs.tasks import Task, Tasks
from quantui.results.shared_files import Shared, shared_files
from quantui.web.parts import on, render, script, view
from quantui.web.result_plots import layer_axis, size_against_kl
from quantui.web.visitor import caller_of

_EVENTS = ("open", "panel", "time", "remove", "dismiss")


@dataclass
class ModelsState:
    """Where one window is."""

    name: str = ""
    """Of the result whose report is open; empty for the list."""
    panel: str = ""
    error: str = ""
    typed: dict[str, str] = field(default_factory=dict, repr=False)
    shared: Shared | None = field(default=None, repr=False)
    """What the open Publish panel would upload."""


class ModelsTab:
    def __init__(self, tab: gr.Tab, service: ChatService) -> None:
        self._service, self._tasks = service, Tasks(service.cpu)
        place, timer = gr.State(ModelsState()), gr.Timer(1, active=False)
        shelf = view(render("waiting", message="Reading the results…"), "shelf", _EVENTS, script("models"))

        shown = [shelf, timer]
        on([tab.select, timer.tick], self._draw, place, shown, trigger_mode="always_last")
        on(shelf.look, self._draw, place, shown)
        actions = [
            (shelf.open, _open),
            (shelf.panel, _toggle_panel),
            (shelf.time, self._time),
            (shelf.remove, self._delete),
            (shelf.dismiss, self._dismiss),
            (shelf.filled, self._submit),
        ]
        for event, action in actions:
            on(event, self._handler(action), place, shown, trigger_mode="always_last")
        self.arrival = self._handler(_open), place, shown

    def _handler(self, action: Callable[[ModelsState, gr.EventData, Caller], None]) -> Callable[..., Any]:
        def handle(place: ModelsState, event: gr.EventData, request: gr.Request) -> tuple[str, gr.Timer]:
            place.error = ""
            try:
                action(place, event, caller_of(request))
            except QuantUIError as error:
                place.error = str(error)
            return self._draw(place, request)

        return handle

    def _draw(self, place: ModelsState, request: gr.Request) -> tuple[str, gr.Timer]:
        caller = caller_of(request)
        tasks = self._tasks.of(caller.owner)
        working = any(not task.finished.is_set() for task in tasks)  # First, so that no ending is missed.
        results, missing = list_entries(caller.owner)
        return draw(place, results, tasks, caller, missing), gr.Timer(active=working)

    def _time(self, place: ModelsState, event: gr.EventData, caller: Caller) -> None:
        self._tasks.time(require_result(event.value, caller.owner), caller)

    def _dismiss(self, place: ModelsState, event: gr.EventData, caller: Caller) -> None:
        self._tasks.dismiss(caller.owner, lambda task: task.id == event.value)
        if place.panel == f"cancel {event.value}":
            place.panel = ""

    def _delete(self, place: ModelsState, event: gr.EventData, caller: Caller) -> None:
        name = str(event.value)
        result = find_result(name, caller.owner)
        models = require_whole(result).models if result else []
        names = {name, *(model.name for model in models)}
        self._tasks.dismiss(caller.owner, lambda task: task.subject in names or task.outcome == name)
        for model in models:
            self._service.unload(caller.owner, str(model.path))
        delete_result(name, caller.owner)
        place.name = place.panel = ""

    def _submit(self, place: ModelsState, event: gr.EventData, caller: Caller) -> None:
        typed = defaultdict(str, {name: str(text) for name, text in event.fields.items()})
        if event.value == "add":
            self._tasks.add(typed["model"], typed["source"], caller)
        elif event.value == "score":
            self._tasks.score(require_result(place.name, caller.owner), typed["source"], caller)
        elif event.value == "convert":
            self._tasks.convert(require_result(place.name, caller.owner), typed["format"], caller)
        elif event.value == "publish":
            caller = replace(caller, token=typed["token"].strip() or caller.token)
            self._tasks.publish(require_result(place.name, caller.owner), typed["repo"], "private" in typed, caller)
        place.panel = ""
        place.typed = {name: text for name, text in typed.items() if name != "token"}


def draw(
    place: ModelsState,
    results: list[ListedModel],
    tasks: list[Task],
    caller: Caller,
    missing: Sequence[Missing] = (),
) -> str:
    common = {"tasks": tasks, "visitor": caller}
    reports = (each for result in results for each in (result, *result.sizes))
    if result := next((each for each in reports if each.name == place.name), None):
        if result.sizes:
            return render("sizes", place=place, result=result, plot=size_against_kl(result.models), **common)
        axis = result.report and layer_axis(result.report)
        return render("report", place=place, result=result, layer_axis=axis, **common)
    if place.name:  # An old address, or a result that went while its report was open.
        place = ModelsState(error=f"There is no result named {place.name!r:.200}. It may have been deleted or moved.")
    variants = defaultdict(list)
    for result in results:
        variants[result.source].append(result)
    families = []
    for source, family in variants.items():
        models = [model for result in family for model in result.models]
        families.append((family, models, size_against_kl(models) if source else None))
    return render("models", place=place, families=families, missing=missing, **common)


def _open(place: ModelsState, event: gr.EventData, caller: Caller) -> None:
    place.name, place.panel, place.typed = str(event.value), "", {}


def _toggle_panel(place: ModelsState, event: gr.EventData, caller: Caller) -> None:
    result = find_result(place.name, caller.owner)
    if result is None:
        place.name = ""
    elif event.value == "publish" != place.panel:
        place.shared = shared_files(result.folder, require_whole(result).record)
    place.panel = "" if place.panel == event.value else str(event.value)
