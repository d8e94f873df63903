"""Compare: several models beside their original, on the user's own task."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.core.units import format_size
from quantui.engine.reply import DEFAULT_MAX_TOKENS
from quantui.evaluation.entrants import Settings
from quantui.evaluation.marking import DEFAULT_MATCH, MARKERS
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.comparisons import Asked, Comparisons
from quantui.jobs.results import list_models
from quantui.jobs.sharing import CpuSharing
from quantui.web.compare_plots import size_against_kl, size_against_score
from quantui.web.kept_form import keep_form
from quantui.web.parts import Form, heading, line, notice, on, render, script, segments, view
from quantui.web.visitor import caller_of

_REASONING = {"Model's own": None, "On": True, "Off": False}
_MAX_TYPED = 4096
_FLIPS_AT_ONCE = 10


@dataclass
class Looking:
    """What one window is looking at. The window keeps it."""

    opened: str | None = None
    model: int | None = None
    """Whose flipped rows are shown."""
    flips: int = _FLIPS_AT_ONCE
    deleting: bool = False


class CompareTab:
    def __init__(self, page: gr.Blocks, tab: gr.Tab, cpu: CpuSharing, limits: Limits | None) -> None:
        self._comparisons = Comparisons(cpu)
        with gr.Column(elem_id="compare-form"):
            heading(
                "Does the small one still do your task?",
                "Set models beside their original: their size, speed and KL, and their score on your own prompts.",
            )
            with gr.Row(elem_id="compare-fields"):
                with gr.Column(min_width=280):
                    self._model_fields(public=bool(limits))
                with gr.Column(min_width=280):
                    self._task_fields(limits)
            self._notice = view(elem_id="compare-notice")
            with gr.Row(elem_classes="actions"):
                start = gr.Button("Compare", variant="primary")

        def answer(asked: dict[str, Any], request: gr.Request) -> dict[str, Any]:  # Gradio takes no method here.
            return self._answer(asked, caller_of(request))

        self._board = view("", "comparison", [], script("compare"), server_functions=[answer], started=None)

        kept = {
            "others": self._others,
            "source": self._source,
            "task": self._task,
            "match": self._match,
            "max_tokens": self._max_tokens,
            "reasoning": self._reasoning,
        }
        keep_form(page, "compare", kept)
        on([page.load, tab.select], _offer_listed, outputs=self._listed)
        on(start.click, self._start, {self._listed, *kept.values()}, [self._notice, self._board], trigger_mode="once")

    def _model_fields(self, public: bool) -> None:
        self._listed = gr.CheckboxGroup([], label="Your models", visible=False, elem_id="compare-listed")
        kinds = "Hub names" if public else "Folders, GGUF files or Hub names"
        self._others = gr.Textbox(
            label="Other models",
            info=f"{kinds}, one to a line.",
            placeholder="owner/model-GGUF:Q4_K_M",
            lines=2,
            max_length=_MAX_TYPED,
            html_attributes=gr.InputHTMLAttributes(spellcheck=False, autocapitalize="off"),
        )
        self._source = line(
            "Their original", "Needed only if none of them is your own result.", "As recorded", max_length=_MAX_TYPED
        )

    def _task_fields(self, limits: Limits | None) -> None:
        with gr.Column(elem_id="compare-task"):
            self._task = gr.File(label="Your task", file_count="multiple", elem_id="task-upload")
            view(render("task_help", limits=limits))
        self._match = gr.Dropdown(
            [(marker.label, name) for name, marker in MARKERS.items()],
            value=DEFAULT_MATCH,
            label="A reply passes if it",
            filterable=False,
        )
        with gr.Row():
            self._max_tokens = gr.Number(
                DEFAULT_MAX_TOKENS, label="Longest reply, in tokens", precision=0, min_width=170
            )
            self._reasoning = segments(list(_REASONING), "Reasoning")
            self._reasoning.min_width = 240

    def _start(self, form: Form, request: gr.Request) -> Form:
        caller, typed = caller_of(request), map(unquote, (form[self._others] or "").splitlines())
        try:
            asked = Asked(
                models=(*(form[self._listed] or ()), *filter(None, typed)),
                source=unquote(form[self._source] or ""),
                uploads=tuple(map(str, form[self._task] or ())),
                match=form[self._match],
                settings=Settings(max_tokens=form[self._max_tokens], reasoning=_REASONING.get(form[self._reasoning])),
            )
            started = self._comparisons.start(asked, caller)
        except QuantUIError as error:
            return {self._notice: notice(caller.shown(str(error)))}
        return {self._notice: "", self._board: gr.HTML(started=started.id)}

    def _answer(self, asked: dict[str, Any], caller: Caller) -> dict[str, Any]:
        """What assets/scripts/compare.js calls."""
        looking, problem = Looking(**asked["looking"]), ""
        action, value = asked["action"], str(asked["value"])
        if action == "export":
            found = next((each.found for each in self._comparisons.of(caller) if each.id == value), None)
            return {"file": found and json.dumps(found.as_json(), indent=1)}
        try:
            looking = self._act(action, value, looking, caller)
        except QuantUIError as error:
            problem = caller.shown(str(error))
        every = self._comparisons.of(caller)
        if not every:
            return {"board": "", "looking": asdict(Looking()), "active": False}
        opened = next((each for each in every if each.id == looking.opened), every[0])
        board = render(
            "compare",
            every=every,
            opened=opened,
            looking=looking,
            problem=problem,
            progress=self._comparisons.progress(opened),
            by_score=opened.found and size_against_score(opened.found),
            by_kl=opened.found and size_against_kl(opened.found),
        )
        return {"board": board, "looking": asdict(looking), "active": any(each.active for each in every)}

    def _act(self, action: str, value: str, looking: Looking, caller: Caller) -> Looking:
        match action:
            case "open":
                return Looking(value)
            case "flips" if value.isdecimal():
                return Looking(looking.opened, int(value))
            case "more":
                looking.flips += 5 * _FLIPS_AT_ONCE
            case "ask-delete" | "keep":
                looking.opened, looking.deleting = value, action == "ask-delete"
            case "cancel":
                self._comparisons.cancel(value, caller)
            case "delete":
                self._comparisons.delete(value, caller)
                return Looking()
        return looking


def _offer_listed(request: gr.Request) -> Any:
    models = list_models(caller_of(request).owner)
    choices = [(f"{model.name} ({format_size(model.size_bytes)})", model.name) for model in models]
    return gr.update(choices=choices, visible=bool(choices))
