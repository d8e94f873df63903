"""Quantize: a wizard of four steps that ends in a queued job."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from quantui.errors import QuantUIError
from quantui.hardware.gpu import probe_gpus
from quantui.jobs.preflight import review, submit
from quantui.jobs.store import Order
from quantui.paths import typed_path, unquote
from quantui.recipe import EFFORTS, METHODS, Recipe
from quantui.scheme import BIT_WIDTHS, GROUP_SIZES
from quantui.units import parse_size
from quantui.web.format_fields import FormatFields
from quantui.web.parts import METHOD_NAMES, SUGGESTED_MODEL, context_field, heading, notice, on, render, view

_DEFAULT = Recipe()
_DEVICES = [("Automatic", "auto"), ("CPU", "cpu")]
_AUTOMATIC_GROUP = 0
_SOURCES = [
    ("Built-in text", "builtin"),
    ("Upload a file", "upload"),
    ("A file here", "path"),
    ("Hub dataset", "dataset"),
]

Form = dict[Any, Any]


class QuantizeTab:
    def __init__(self, page: gr.Blocks) -> None:
        self.started = gr.State()
        """The id of the job that was last started."""
        with gr.Tabs(selected="model", elem_id="wizard", overflow_behavior="wrap") as self.steps:
            with gr.Tab("Model", id="model", render_children=True):
                self._model_step()
            with gr.Tab("Method", id="method", render_children=True):
                self._method_step()
            with gr.Tab("Calibration", id="calibration", render_children=True):
                self._calibration_step()
            with gr.Tab("Review", id="review", render_children=True) as last_step:
                self._review_step()

        form = {
            *(self.model, self.method, self.effort, self.bits, self.group, self.asymmetric, self.keep_basis),
            *(self.device, self.source, self.upload, self.path, self.dataset, self.samples, self.length),
            *(self.target, self.scoring, self.context, self.saving.runtime, self.saving.format),
        }
        on(page.load, _device_choices, outputs=self.device)
        on(
            [last_step.select, self.context.input],
            self._review,
            form,
            [self.plan, self.start],
            trigger_mode="always_last",
        )
        on(self.start.click, self._start, form, [self.plan, self.started, self.steps])

    def _model_step(self) -> None:
        heading(
            "Which model should be made smaller?",
            "Quantizing stores a model's weights in fewer bits, so it needs less memory and answers faster. "
            "Nothing large is downloaded until you start.",
        )
        self.model = gr.Textbox(
            SUGGESTED_MODEL,
            label="Model name or folder",
            info="A name from the Hugging Face Hub, or a folder on this machine. The one suggested is small and quick.",
            max_lines=1,
        )
        on(self.model.submit, lambda: gr.Tabs(selected="review"), outputs=self.steps)
        with gr.Row(elem_classes="actions"):
            self._go("Choose settings", "method")
            self._go("Review", "review", primary=True)

    def _method_step(self) -> None:
        heading("Where will it run, and how should it be rounded?", "The choices already made suit most models.")
        self.saving = FormatFields()
        self.method = gr.Radio(
            [(METHOD_NAMES[method], method) for method in METHODS],
            value=_DEFAULT.method,
            label="Method",
            info="GPTQ makes up for each rounding error with the weights still to come. AWQ protects the weights "
            "that matter most. Plain rounding is the quickest, and loses the most.",
        )
        with gr.Row():
            self.bits = gr.Radio(
                BIT_WIDTHS,
                value=_DEFAULT.bits,
                label="Bits per weight",
                info="Fewer is smaller; below 4, quality falls fast.",
            )
            self.effort = gr.Radio(
                [(effort.title(), effort) for effort in EFFORTS],
                value=_DEFAULT.effort,
                label="Effort",
                info="More time buys quality. The size stays the same.",
            )
        with gr.Accordion("Expert settings", open=False, elem_classes="fold"):
            self.target = gr.Textbox(
                label="Target size",
                info="Takes the place of bits per weight: each layer gets its own width, to fill this size.",
                placeholder="Optional, such as 900MB",
                max_lines=1,
            )
            on(self.target.change, lambda text: gr.update(interactive=not text.strip()), self.target, self.bits)
            with gr.Row():
                self.group = gr.Radio(
                    [("Automatic", _AUTOMATIC_GROUP), *((str(size), size) for size in GROUP_SIZES)],
                    value=_DEFAULT.group_size or _AUTOMATIC_GROUP,
                    label="Group size",
                    info="Weights that share a scale. Fewer is more exact, and a little larger.",
                )
                self.device = gr.Radio(_DEVICES, value="auto", label="Device", info="Where the job computes.")
            with gr.Row():
                self.asymmetric = gr.Checkbox(
                    _DEFAULT.asymmetric, label="Asymmetric", info="Gives each group an offset too. Fewer tools load it."
                )
                self.keep_basis = gr.Checkbox(
                    _DEFAULT.keep_basis,
                    label="Keep the basis",
                    info="Folds nothing into the weights, so that adapters made for the original still fit.",
                )
        self.saving.govern(self.bits, self.asymmetric, self.target)
        with gr.Row(elem_classes="actions"):
            self._go("Back", "model")
            self._go("Next", "calibration", primary=True)

    def _calibration_step(self) -> None:
        heading(
            "What text should it learn from?",
            "GPTQ and AWQ watch the model read some text, to see which weights matter. Text like your own use is best; "
            "the built-in mix of prose, chat, code and languages suits general use. "
            "Plain rounding needs none, unless it has a target size.",
        )
        self.source = gr.Radio(_SOURCES, value="builtin", label="Calibration text")
        self.upload = gr.File(label="Text or JSONL file", visible=False, height=150, elem_id="calibration-upload")
        self.path = gr.Textbox(
            label="Path of a text or JSONL file", placeholder="~/notes.txt", max_lines=1, visible=False
        )
        self.dataset = gr.Textbox(
            label="Dataset name",
            info="Settings may follow the name, after commas.",
            placeholder="Salesforce/wikitext,config=wikitext-2-raw-v1,split=train,column=text",
            max_lines=1,
            visible=False,
        )
        fields = {"upload": self.upload, "path": self.path, "dataset": self.dataset}
        on(
            self.source.input,
            lambda kind: [gr.update(visible=kind == name) for name in fields],
            self.source,
            [*fields.values()],
        )
        with gr.Row():
            self.samples = gr.Number(_DEFAULT.samples, label="Samples", info="More is better, and slower.")
            self.length = gr.Number(
                _DEFAULT.length, label="Tokens per sample", info="A token is about three quarters of a word."
            )
        with gr.Accordion("Score the result on my own text", open=False, elem_classes="fold"):
            self.scoring = gr.File(
                label="A text file that calibration does not use", height=150, elem_id="scoring-upload"
            )
        with gr.Row(elem_classes="actions"):
            self._go("Back", "method")
            self._go("Review", "review", primary=True)

    def _review_step(self) -> None:
        self.plan = view(elem_id="plan")
        with gr.Row(elem_classes="actions"):
            self.context = context_field("Plan for chats of up to")
            self._go("Back", "calibration")
            self.start = gr.Button("Start quantizing", variant="primary", interactive=False)

    def _go(self, label: str, step: str, *, primary: bool = False) -> None:
        button = gr.Button(label, variant="primary" if primary else "secondary")
        on(button.click, lambda: gr.Tabs(selected=step), outputs=self.steps)

    def _review(self, form: Form) -> Iterator[tuple[str, gr.Button]]:
        yield render("waiting", message="Reading the model's description…"), gr.Button(interactive=False)
        try:
            order = self._order(form)
            plan = review(order, form[self.context])
        except QuantUIError as error:
            yield notice(error), gr.Button(interactive=False)
        else:
            yield render("plan", plan=plan, order=order), gr.Button(interactive=plan.can_quantize)

    def _start(self, form: Form) -> Form:
        uploads = [form[self.upload] if form[self.source] == "upload" else None, form[self.scoring]]
        try:
            job = submit(self._order(form), form[self.context], [str(upload) for upload in uploads if upload])
        except QuantUIError as error:
            return {self.plan: notice(error)}
        return {self.started: job.id, self.steps: gr.Tabs(selected="model")}

    def _order(self, form: Form) -> Order:
        target = (form[self.target] or "").strip()
        recipe = Recipe(
            method=form[self.method],
            effort=form[self.effort],
            bits=_DEFAULT.bits if target else form[self.bits],
            target_size=parse_size(target) if target else None,
            group_size=form[self.group] or None,
            asymmetric=form[self.asymmetric],
            keep_basis=form[self.keep_basis],
            calibration=self._calibration(form),
            samples=form[self.samples],
            length=form[self.length],
            format=form[self.saving.format],
        )
        scoring = form[self.scoring]
        return Order(form[self.model], recipe, form[self.device], str(scoring) if scoring else None)

    def _calibration(self, form: Form) -> tuple[str, ...]:
        kind = form[self.source]
        if kind == "builtin":
            return ()
        given = unquote(form[{"upload": self.upload, "path": self.path, "dataset": self.dataset}[kind]] or "")
        if not given:
            raise QuantUIError(
                "No calibration text was given. Add it in the Calibration step, or use the built-in text."
            )
        return (str(typed_path(given).absolute()) if kind == "path" else given,)


def _device_choices() -> gr.Radio:
    gpus, _ = probe_gpus()
    return gr.Radio([*_DEVICES, *((f"GPU {gpu.index}: {gpu.name}", f"cuda:{gpu.index}") for gpu in gpus)])
