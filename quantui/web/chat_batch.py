"""A file of prompts, answered by both models into a table."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.chat import ChatRoom
from quantui.jobs.preflight import Limits
from quantui.jobs.prompts import read_prompts_apart, suffixes
from quantui.web.chat_fields import ChatSettings, Form
from quantui.web.chats import Chat
from quantui.web.parts import notice, on, render, view
from quantui.web.visitor import Visitor, visitor_of

_REDRAW_SECONDS = 1.0
_SHOWN_ROWS = 200


class Batch:
    def __init__(self, room: ChatRoom, chat: gr.State, settings: ChatSettings, limits: Limits | None) -> None:
        self._room, self._chat, self._settings = room, chat, settings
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
                    self._run = gr.Button("Run the prompts", variant="primary")
                    self._stop = gr.Button("Stop the batch", interactive=False)
        self._table = view(elem_id="batch", events=())

        form = {chat, self._file, self._column, *settings.fields}
        on(self._run.click, self._start, form, [self._table, self._run, self._stop])
        on(self._stop.click, Chat.stop_batch, chat)

    def _start(self, form: Form, request: gr.Request) -> Iterator[Form]:
        chat, visitor = form[self._chat], visitor_of(request)
        chat.stop_batch()
        try:
            if not form[self._file]:
                raise QuantUIError("No file is chosen. Upload a file of prompts first.")
            setup = self._settings.read(form, visitor)
            yield self._drawn(render("waiting", message="Reading the file…"), busy=True)
            prompts = read_prompts_apart(Path(form[self._file]), form[self._column] or "", visitor.limits)
            chat.batch, chat.prompts = self._room.ask_each(prompts.conversations, setup), prompts
        except QuantUIError as error:
            refusal = notice(QuantUIError(visitor.shown(str(error))))
            yield self._drawn(refusal + (table_of(chat, visitor) if chat.batch else ""), busy=False)
            return
        chat.keep(visitor.owner)
        try:
            while not chat.batch.finished.wait(_REDRAW_SECONDS):
                yield self._drawn(table_of(chat, visitor), busy=True)
        except GeneratorExit:  # The page was closed.
            chat.stop_batch()
            raise
        yield self._drawn(table_of(chat, visitor), busy=False)

    def _drawn(self, html: str, busy: bool) -> Form:
        return {self._table: html, self._run: gr.update(interactive=not busy), self._stop: gr.update(interactive=busy)}


def table_of(chat: Chat, visitor: Visitor) -> str:
    assert chat.batch
    turns = chat.batch.turns
    replies = {side: [reply for turn in turns if (reply := turn.answers[side].reply)] for side in turns[0].answers}
    speeds = {side: median(reply.tokens_per_second for reply in each) for side, each in replies.items() if each}
    return render("batch", chat=chat, turns=turns, speeds=speeds, most=_SHOWN_ROWS, shown=visitor.shown)
