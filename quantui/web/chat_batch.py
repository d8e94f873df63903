"""A file of prompts, answered by both models into a table."""

from pathlib import Path
from statistics import median
from typing import Any

import gradio as gr

from quantui.core.errors import QuantUIError
from quantui.jobs.caller import Limits
from quantui.jobs.chat import ChatService
from quantui.jobs.chat_actions import start_batch
from quantui.jobs.chat_store import BATCHES
from quantui.jobs.conversation import Turn
from quantui.jobs.prompts import suffixes
from quantui.web.chat_fields import ChatSettings
from quantui.web.chat_visits import BATCH_FORM
from quantui.web.chats import Pane, PaneEvent, PaneState, library_view, patched_view
from quantui.web.kept_form import keep_form

_REDRAW_SECONDS = 1.0
_SHOWN_ROWS = 200


class Batch:
    def __init__(self, page: gr.Blocks, service: ChatService, settings: ChatSettings, limits: Limits | None) -> None:
        self._service, self._settings = service, settings
        with gr.Row(elem_id="batch-fields"):
            self._file = gr.File(label="File of prompts", show_label=False, elem_id="prompts-upload", height=132)
            with gr.Column():
                self._column = gr.Textbox(
                    label="Column of prompts",
                    info=f"Takes {' '.join(suffixes(limits))}. A text file holds one prompt to a line.",
                    placeholder="Found by itself",
                    max_lines=1,
                    max_length=200,
                )
                with gr.Row(elem_classes="actions"):
                    run = gr.Button("Run the prompts", variant="primary")
                    stop = gr.Button("Stop the batch", interactive=False)
        views = patched_view("batch", ()), library_view("batches")
        self._pane = pane = Pane(page, "batch", BATCHES, *views, batch_figures, _REDRAW_SECONDS)
        keep_form(page, BATCH_FORM, {"file": self._file, "column": self._column})

        pane.attach(run, stop)
        pane.when_idle = _fall_back
        pane.on(pane.recalled.then, _fall_back)
        pane.on(run.click, self._start, [self._file, self._column, *settings.fields], trigger_mode="once")
        pane.on(pane.library.open, self._open)

    def _start(self, call: PaneEvent) -> None:
        if not (file := call.form[self._file]):
            raise QuantUIError("No file is chosen. Upload a file of prompts first.")
        column = call.form[self._column] or ""
        call.showing.chat = start_batch(self._service, Path(file), column, self._settings.read(call))

    def _open(self, call: PaneEvent) -> None:
        self._pane.open(call)


def _fall_back(call: PaneEvent) -> None:
    """With none open, or in place of one whose file was refused, the latest batch is shown."""
    showing = call.showing
    if showing.chat and (showing.chat.turns or showing.busy):
        return
    showing.error = showing.chat.problem if showing.chat else showing.error
    latest = next((entry for entry in BATCHES.entries(call.caller) if not entry.problem), None)
    showing.chat = BATCHES.find(latest.id, call.caller) if latest else None


def batch_figures(showing: PaneState) -> dict[str, Any]:
    turns = showing.chat.turns if showing.chat else []
    speeds: dict[int, list[float]] = {}
    for turn in turns:
        for side, answer in turn.answers.items():
            if answer.reply:
                speeds.setdefault(side, []).append(
                    answer.reply.plain_tokens_per_second or answer.reply.tokens_per_second
                )
    medians = {side: median(each) for side, each in speeds.items()}
    guessed = any(answer.reply and answer.reply.drafted_tokens for turn in turns for answer in turn.answers.values())
    return {
        "turns": turns,
        "speeds": medians,
        "guessed": guessed,
        "most": _SHOWN_ROWS,
        "ending_of_batch": _ending(turns),
    }


def _ending(turns: list[Turn]) -> str:
    unfinished = [each for turn in turns for each in turn.answers.values() if not each.finished and not each.error]
    if any(answer.interrupted for answer in unfinished):
        return "Cut off when the app ended"
    return "Stopped" if unfinished else "Finished"
