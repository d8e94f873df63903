"""Quantize: a wizard of four steps that ends in a queued job, beside a plan that follows every setting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gradio as gr

from quantui.checkpoint.hub import using_token
from quantui.checkpoint.source import Source
from quantui.errors import QuantUIError
from quantui.jobs.preflight import Limits, admit_source, submit
from quantui.jobs.review import DEMO, Draft, Review, preview_draft, review
from quantui.jobs.store import Order
from quantui.paths import unquote
from quantui.recipe import Recipe
from quantui.runtime.reply import DEFAULT_CONTEXT
from quantui.web.calibration_fields import CalibrationFields
from quantui.web.model_picker import ModelPicker
from quantui.web.parts import Form, context_field, notice, on, render, view
from quantui.web.recipe_fields import RecipeFields
from quantui.web.visitor import Visitor, visitor_of

_STEPS = ("model", "recipe", "calibration", "review")


@dataclass(frozen=True)
class Started:
    job_id: str
    is_demo: bool = False


class QuantizeTab:
    def __init__(self, page: gr.Blocks, limits: Limits | None) -> None:
        self.started = gr.State()
        self._sources = gr.State({})
        """The Hub's last answer, so that changing a setting does not ask it again."""
        with gr.Row(elem_id="workbench"):
            with gr.Tabs(selected="model", elem_id="wizard", overflow_behavior="wrap") as self._steps:
                steps = {name: gr.Tab(name.title(), id=name, render_children=True) for name in _STEPS}
                with steps["model"]:
                    self._model = ModelPicker(page, public=bool(limits))
                    with gr.Row(elem_classes="actions"):
                        proceed = gr.Button("Continue", variant="primary")
                with steps["recipe"]:
                    self._recipe = RecipeFields(page, public=bool(limits))
                    self._ways({"Back": "model", "Calibration text": "calibration", "Review": "review"})
                with steps["calibration"]:
                    self._calibration = CalibrationFields(limits)
                    self._ways({"Back": "recipe", "Review": "review"})
                with steps["review"]:
                    self._summary = view(elem_id="plan")
                    self._refusal = view(elem_id="refusal")
                    with gr.Row(elem_classes="actions"):
                        self._go("Back", "calibration")
                        self._start = gr.Button("Start quantizing", variant="primary", interactive=False)
            with gr.Column(elem_id="aside"):
                self._fit = view(render("welcome", limits=limits, problem=""), "fit", events=["demo"])
                self._context = context_field("Plan for chats of up to")

        fields: list[Any] = [*self._recipe.fields, *self._calibration.fields, self._context]
        form = {self._sources, self._model.name, *fields}
        # Half-typed text would be refused at every key.
        changes = [field.blur if isinstance(field, gr.Textbox) else field.change for field in fields]
        changes += [field.submit for field in fields if isinstance(field, gr.Textbox)]
        changes += [steps[name].select for name in _STEPS[1:]]
        shown = [self._fit, self._recipe.advice, self._summary, self._refusal, self._start]
        on(changes, self._review, form, shown, trigger_mode="always_last")

        chosen = [self._model.name, self._model.notice, self._steps]
        naming = {self._sources, self._model.name, *self._recipe.fields}
        on([proceed.click, self._model.name.submit], self._choose, naming, chosen)
        on(self._model.offers.pick, self._pick, naming, chosen)
        on(self._calibration.preview.show, self._preview, form, self._calibration.preview)
        on(self._start.click, self._submit, form, [self._refusal, self.started, self._steps])
        on(self._fit.demo, self._demo, outputs=[self._fit, self.started])
        self.arrival = (self._arrive, None, [self._model.name, self._steps])

    def _ways(self, steps: dict[str, str]) -> None:
        with gr.Row(elem_classes="actions"):
            for label, step in steps.items():
                self._go(label, step)

    def _go(self, label: str, step: str) -> None:
        button = gr.Button(label, variant="primary" if step == "review" else "secondary")
        on(button.click, lambda: gr.Tabs(selected=step), outputs=self._steps)

    def _arrive(self, event: gr.EventData) -> tuple[Any, gr.Tabs]:
        return event.value or gr.skip(), gr.Tabs(selected="model")

    def _pick(self, form: Form, request: gr.Request, event: gr.EventData) -> Iterator[Form]:
        yield {self._model.name: event.value}
        yield from self._choose(form | {self._model.name: event.value}, request)

    def _choose(self, form: Form, request: gr.Request) -> Iterator[Form]:
        visitor = visitor_of(request)
        yield {self._model.notice: render("waiting", message="Reading the model's description…")}
        form[self._sources].clear()
        try:
            self._source(form, visitor)
        except QuantUIError as error:
            yield {self._model.notice: notice(visitor.shown(str(error)))}
        else:
            yield {self._model.notice: "", self._steps: gr.Tabs(selected="recipe")}

    def _review(self, form: Form, request: gr.Request) -> Iterator[Form]:
        visitor = visitor_of(request)
        if not unquote(form[self._model.name] or ""):
            hint = render("aside", message="Name a model in the first step to see its plan.")
            yield self._show(render("welcome", limits=visitor.limits, problem=""), hint, hint)
            return
        if self._key(form, visitor) not in form[self._sources]:
            waiting = render("waiting", message="Working out the plan…")
            yield self._show(waiting, waiting, waiting)
        try:
            checked = self._reviewed(form, visitor)
        except QuantUIError as error:
            refusal = notice(visitor.shown(str(error)))
            yield self._show(render("unplanned", message=visitor.shown(str(error))), refusal, refusal)
        else:
            views = (render(name, review=checked, shown=visitor.shown) for name in ("fit", "advice", "plan"))
            yield self._show(*views) | {self._start: gr.update(interactive=checked.plan.can_quantize)}

    def _show(self, *views: str) -> Form:
        shown: Form = dict(zip((self._fit, self._recipe.advice, self._summary), views, strict=True))
        return shown | {self._refusal: "", self._start: gr.update(interactive=False)}

    def _preview(self, form: Form, request: gr.Request) -> Iterator[str]:
        visitor, found, problem = visitor_of(request), None, ""
        yield render("preview", preview=None, problem="", busy=True)
        try:
            with using_token(visitor.hub_token):
                found = preview_draft(self._draft(form), self._source(form, visitor), visitor.limits)
        except QuantUIError as error:
            problem = visitor.shown(str(error))
        yield render("preview", preview=found, problem=problem, busy=False, shown=visitor.shown)

    def _submit(self, form: Form, request: gr.Request) -> Form:
        visitor = visitor_of(request)
        try:
            draft, checked = self._draft(form), self._reviewed(form, visitor)
            job = submit(checked.order, draft.context, draft.uploads, visitor.owner, visitor.hub_token, visitor.limits)
        except QuantUIError as error:
            return {self._refusal: notice(visitor.shown(str(error)))}
        return {self.started: Started(job.id), self._steps: gr.Tabs(selected="model")}

    def _demo(self, request: gr.Request) -> Iterator[Form]:
        visitor = visitor_of(request)
        yield {self._fit: render("waiting", message="Starting the demo…")}
        try:
            job = submit(DEMO, DEFAULT_CONTEXT, (), visitor.owner, visitor.hub_token, visitor.limits)
        except QuantUIError as error:
            yield {self._fit: render("welcome", limits=visitor.limits, problem=visitor.shown(str(error)))}
        else:
            yield {self._fit: render("welcome", limits=visitor.limits, problem=""), self.started: Started(job.id, True)}

    def _draft(self, form: Form) -> Draft:
        recipe = Recipe(**self._recipe.recipe_settings(form), **self._calibration.recipe_settings(form))
        settings = self._recipe.order_settings(form)
        order = Order(form[self._model.name], recipe, report_text=self._calibration.report_text(form), **settings)
        undecided, runtime = self._recipe.undecided(form), self._recipe.runtime(form)
        return Draft(order, undecided, runtime, form[self._context], self._calibration.uploads(form))

    def _reviewed(self, form: Form, visitor: Visitor) -> Review:
        with using_token(visitor.hub_token):
            return review(self._draft(form), self._source(form, visitor), visitor.limits)

    def _key(self, form: Form, visitor: Visitor) -> tuple[str, str | None, bool, str | None]:
        settings = self._recipe.order_settings(form)
        name = form[self._model.name] or ""
        return name, settings.get("revision"), settings.get("trust_remote_code", False), visitor.hub_token

    def _source(self, form: Form, visitor: Visitor) -> Source:
        known, key = form[self._sources], self._key(form, visitor)
        if (source := known.get(key)) is None:
            name, revision, trusted, token = key
            with using_token(token):
                source = admit_source(name, visitor.limits, revision, trusted)
            known.clear()
            known[key] = source
        return source
