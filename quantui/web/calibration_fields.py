"""The wizard's third step: the text that the model reads, with a preview of it."""

from typing import Any

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.preflight import PUBLIC_SUFFIXES, Limits
from quantui.paths import typed_path, unquote
from quantui.recipe import Recipe
from quantui.units import format_size
from quantui.web.parts import Form, heading, line, on, render, segments, view

_KINDS = [("Built-in text", "builtin"), ("Upload", "upload"), ("File or folder", "path"), ("Hub dataset", "dataset")]
_DEFAULT = Recipe()


class CalibrationFields:
    def __init__(self, limits: Limits | None) -> None:
        heading(
            "What text should it learn from?",
            "GPTQ and AWQ watch the model read some text, to see which weights matter. "
            "Text like your own use is best, and the built-in mix suits general use.",
        )
        self._kind = segments(_KINDS[:2] if limits else _KINDS, "Calibration text")
        types = list(PUBLIC_SUFFIXES) if limits else None
        self._given: dict[str, Any] = {
            "upload": gr.File(
                label=f"Text, JSON or CSV, up to {format_size(limits.upload_bytes)}"
                if limits
                else "Text, JSON, CSV or Parquet",
                file_count="multiple",
                file_types=types,
                visible=False,
                elem_id="calibration-upload",
            )
        }
        if not limits:
            self._given["path"] = line("Path", "Text, Markdown, JSON, CSV or Parquet.", "~/notes.txt", visible=False)
            self._given["dataset"] = line(
                "Dataset name",
                "Settings may follow the name, after commas.",
                "Salesforce/wikitext,config=wikitext-2-raw-v1,split=train",
                visible=False,
            )
        self._column = line("Column", "For a table with several columns of text.", "Found by itself", visible=False)
        with gr.Row():
            self._samples = gr.Number(_DEFAULT.samples, label="Samples", info="More is better, and slower.")
            self._length = gr.Number(_DEFAULT.length, label="Tokens per sample", info="A token is about ¾ of a word.")
        offer = render("preview", preview=None, problem="", busy=False)
        self.preview = view(offer, "preview", events=["show"])
        with gr.Accordion("Score the result on my own text", open=False, elem_classes="fold"):
            self._scoring = gr.File(
                label="A text file that calibration does not use",
                file_types=types,
                elem_id="scoring-upload",
            )
        upload, *typed = [*self._given.values(), self._column]
        self.fields = [self._kind, upload, *typed, self._samples, self._length, self._scoring]

        on(self._kind.change, self._reveal, self._kind, [upload, *typed], trigger_mode="always_last")
        on(
            [field.change for field in self.fields[:-1]],
            lambda: offer,
            outputs=self.preview,
            trigger_mode="always_last",
        )

    def recipe_settings(self, form: Form) -> dict[str, Any]:
        sources = self._sources(form)
        if not sources and form[self._kind] != "builtin":
            raise QuantUIError(
                "No calibration text was given. Add it in the Calibration step, or use the built-in text."
            )
        return {"calibration": sources, "samples": form[self._samples], "length": form[self._length]}

    def report_text(self, form: Form) -> str | None:
        return str(form[self._scoring]) if form[self._scoring] else None

    def uploads(self, form: Form) -> tuple[str, ...]:
        files = (form[self._given["upload"]] or []) if form[self._kind] == "upload" else []
        return tuple(str(file) for file in (*files, form[self._scoring]) if file)

    def _sources(self, form: Form) -> tuple[str, ...]:
        kind = form[self._kind]
        given = form[self._given[kind]] if kind in self._given else None
        names = list(map(str, given or []) if kind == "upload" else filter(None, [unquote(given or "")]))
        if kind == "path":
            names = [str(typed_path(name).absolute()) for name in names]
        column = unquote(form[self._column] or "")
        return tuple(f"{name},column={column}" if column else name for name in names)

    def _reveal(self, kind: str) -> list[Any]:
        return [*(gr.update(visible=kind == name) for name in self._given), gr.update(visible=kind != "builtin")]
