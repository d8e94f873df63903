"""The wizard's third step: the text that the model reads, with a preview of it."""

from pathlib import Path
from typing import Any

import gradio as gr

from quantui.calibration.folders import PUBLIC_SUFFIXES
from quantui.calibration.sources import parse_source
from quantui.core.errors import QuantUIError
from quantui.core.paths import typed_path, unquote
from quantui.core.units import format_size
from quantui.jobs.caller import Limits
from quantui.jobs.columns import with_columns
from quantui.jobs.store import jobs_folder
from quantui.methods.recipe import Recipe
from quantui.planning.job_spec import JobSpec
from quantui.web.parts import Form, heading, line, on, render, segments, show_changes, view
from quantui.web.uploads import upload_again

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
                label=f"Text, JSON, CSV or Excel, up to {format_size(limits.upload_bytes)}"
                if limits
                else "Text, JSON, CSV, Excel or Parquet",
                file_count="multiple",
                file_types=types,
                visible=False,
                elem_id="calibration-upload",
            )
        }
        if not limits:
            self._given["path"] = line(
                "Path", "Text, JSON, CSV, Excel, Parquet or a folder of pictures.", "~/notes.txt", visible=False
            )
            self._given["dataset"] = line(
                "Dataset name",
                "Settings may follow the name, after commas.",
                "Salesforce/wikitext,config=wikitext-2-raw-v1,split=train",
                visible=False,
            )
        self._column = line(
            "Column",
            "For a table with several columns of text. If tables differ, part the names with semicolons.",
            "Found by itself",
            visible=False,
        )
        with gr.Row():
            self._samples = gr.Number(_DEFAULT.samples, label="Samples", info="More is better, and slower.")
            self._length = gr.Number(_DEFAULT.length, label="Tokens per sample", info="A token is about ¾ of a word.")
        self.preview = view(render("preview", preview=None, problem="", busy=False), "preview", events=["show"])
        with gr.Accordion("Score the result on my own text", open=False, elem_classes="fold") as self._fold:
            self._scoring = gr.File(
                label="A file that calibration does not use",
                file_types=types,
                elem_id="scoring-upload",
            )
            self._scoring_column = line(
                "Scoring column", "For a table with several columns of text.", "Found by itself"
            )
        self.fields = {"kind": self._kind, **self._given, "column": self._column}
        self.fields |= {"samples": self._samples, "length": self._length}
        self.previewed = list(self.fields.values())
        self.fields |= {"scoring": self._scoring, "scoring_column": self._scoring_column}

        self._reveal_after(self._kind.change)
        show_changes(self._scoring.change, self._fold, [self._scoring])

    def follow(self, filling: Any) -> None:
        self._reveal_after(filling.then)
        show_changes(filling.then, self._fold, [self._scoring])

    def recipe_settings(self, form: Form) -> dict[str, Any]:
        sources = self._sources(form)
        if not sources and form[self._kind] != "builtin":
            raise QuantUIError(
                "No calibration text was given. Add it in the Calibration step, or use the built-in text."
            )
        return {"calibration": sources, "samples": form[self._samples], "length": form[self._length]}

    def report_text(self, form: Form) -> str | None:
        if not form[self._scoring]:
            return None
        return with_columns([str(form[self._scoring])], form[self._scoring_column] or "", "scoring")[0]

    def uploads(self, form: Form) -> tuple[str, ...]:
        files = (form[self._given["upload"]] or []) if form[self._kind] == "upload" else []
        return tuple(str(file) for file in (*files, form[self._scoring]) if file)

    def values_of(self, spec: JobSpec) -> Form:
        """Of a job spec that this page made, which has uploads, one path, one dataset or none of them."""
        values = {field: field.value for field in self.fields.values()}
        values |= {self._samples: spec.recipe.samples, self._length: spec.recipe.length}
        if uploads := list(filter(None, map(_as_upload, spec.recipe.calibration))):
            columns = dict.fromkeys(column for _, column in uploads if column)
            values |= {self._kind: "upload", self._given["upload"]: [file for file, _ in uploads]}
            values[self._column] = "; ".join(columns)
        elif spec.recipe.calibration and "path" in self._given:
            typed = spec.recipe.calibration[0]
            kind = "path" if Path(typed).is_absolute() else "dataset"
            values |= {self._kind: kind, self._given[kind]: typed}
        if scoring := spec.report_text and _as_upload(spec.report_text):
            values[self._scoring], values[self._scoring_column] = scoring
        return values

    def _sources(self, form: Form) -> tuple[str, ...]:
        kind = form[self._kind]
        given = form[self._given[kind]] if kind in self._given else None
        names = list(map(str, given or []) if kind == "upload" else filter(None, [unquote(given or "")]))
        if kind == "path":
            names = [str(typed_path(name).absolute()) for name in names]
        return with_columns(names, form[self._column] or "")

    def _reveal_after(self, event: Any) -> None:
        shown = [f"kind === '{name}'" for name in self._given] + ["kind !== 'builtin'"]
        reveal = f"(kind) => [{', '.join(shown)}].map((visible) => ({{ __type__: 'update', visible }}))"
        on(event, None, self._kind, [*self._given.values(), self._column], js=reveal, trigger_mode="multiple")


def _as_upload(typed: str) -> tuple[str, str] | None:
    """A new upload of the file, and its column, if this source is a job's copy of one."""
    if not Path(typed).is_relative_to(jobs_folder()):
        return None
    source = parse_source(typed)
    return upload_again(source.path), source.column or ""
