"""The model and the backend of each side, and the choices that their lists offer."""

from typing import Any

import gradio as gr
from gradio.events import Dependency

from quantui.backends.registry import BACKEND_NAMES, list_backends
from quantui.jobs.conversation import SIDE_NAMES
from quantui.jobs.results import list_models
from quantui.planning.suggestions import DEMO_MODEL
from quantui.web.parts import Form, on, script
from quantui.web.visitor import caller_of


class Sides:
    def __init__(self, tab: gr.Tab) -> None:
        names = [name.title() for name in SIDE_NAMES]
        with gr.Row(elem_id="sides"):
            self.models = [
                gr.Dropdown([], value="", allow_custom_value=True, label=f"{name} model", min_width=120)
                for name in names
            ]
        options: dict[str, Any] = {"filterable": False, "min_width": 130, "elem_classes": "backends", "render": False}
        self.backends = [gr.Dropdown(BACKEND_NAMES, label=f"{name} backend", **options) for name in names]
        """The settings draw these."""
        self.automatic = gr.Checkbox(visible="hidden")
        """Whether the page chose the models, which then follow the newest result."""

        self._offered = gr.JSON(visible=False)
        self.offer_choices(tab.select)
        on(tab.select, self._follow_newest, {self.automatic, *self.models}, self.models)
        on(self.models[0].input, _follow_left, self.models, self.models[1])
        on([model.input for model in self.models], None, outputs=self.automatic, js="() => false")

    def offer_choices(self, event: Any) -> None:
        listed = on(event, _offer, self.backends, self._offered)
        on(listed.then, None, self._offered, [*self.models, *self.backends], js=script("chat_choices"))

    def choose_after(self, filled: Dependency) -> None:
        """If no model was kept, the page chooses."""

        def choose(form: Form, request: gr.Request) -> object:
            if any(form.values()):
                return self._follow_newest(form, request)
            return dict(zip(self.models, _newest_pair(request), strict=True)) | {self.automatic: True}

        on(filled.then, choose, {self.automatic, *self.models}, [*self.models, self.automatic])

    def _follow_newest(self, form: Form, request: gr.Request) -> object:
        pair = dict(zip(self.models, _newest_pair(request), strict=True))
        return pair if form[self.automatic] and any(form[model] != name for model, name in pair.items()) else gr.skip()


def _newest_pair(request: gr.Request) -> tuple[str, str]:
    results = list_models(caller_of(request).owner)
    return (results[0].name, results[0].source) if results else (DEMO_MODEL, "")


def _follow_left(left: str, right: str, request: gr.Request) -> object:
    """An original on the right follows the result on the left."""
    sources = {result.name: result.source for result in list_models(caller_of(request).owner) if result.source}
    return sources[left] if left in sources and right != sources[left] and right in sources.values() else gr.skip()


def _offer(left_backend: str, right_backend: str, request: gr.Request) -> dict[str, Any]:
    results = list_models(caller_of(request).owner)
    names = [*(result.name for result in results), *(result.source for result in results), DEMO_MODEL]
    backends = [
        "auto",
        *(backend.name for backend in list_backends() if backend.available),
        left_backend,
        right_backend,
    ]
    return {
        "models": [*((name, name) for name in dict.fromkeys(names) if name), ("No model", "")],
        "backends": [(name, name) for name in dict.fromkeys(backends)],
    }
