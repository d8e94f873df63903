"""Chat: two models side by side, answering the same messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.chat import ChatRoom, Turn
from quantui.jobs.chat_worker import ChatModel
from quantui.jobs.results import Result, find_result, list_results
from quantui.runtime.backends import BACKEND_NAMES
from quantui.runtime.reply import Sampling
from quantui.web.parts import SUGGESTED_MODEL, context_field, notice, on, render, view

_DEFAULT = Sampling()
_REDRAW_SECONDS = 0.15  # Drawing shares the CPU with the model being timed.

Form = dict[Any, Any]


@dataclass(frozen=True)
class _Side:
    model: gr.Dropdown
    backend: gr.Dropdown


class ChatTab:
    def __init__(self, tab: gr.Tab, room: ChatRoom) -> None:
        self._room = room
        self.turns = gr.State([])
        self._chosen = gr.State(False)
        """Whether the pair is the user's choice, and so must not follow the newest result."""
        with gr.Row(elem_id="sides"):
            self._sides = left, right = _side("Left"), _side("Right")
        self._transcript = view(render("chat", turns=[]), "transcript")
        self._notice = view(elem_id="chat-notice")
        with gr.Row(elem_id="composer"):
            self._message = gr.Textbox(
                label="Message", show_label=False, placeholder="Ask both models something", max_lines=8
            )
            self._send = gr.Button("Send", variant="primary")
            self._stop = gr.Button("Stop", interactive=False)
        with gr.Accordion("Chat settings", open=False, elem_classes="fold"):
            self._settings()
        with gr.Row(elem_classes="actions"):
            unload, clear = gr.Button("Unload models"), gr.Button("New conversation")

        self.pairing = [left.model, right.model, self._chosen, self.turns, self._transcript]
        form = {self.turns, self._message, self._system, self._context, *self._sampling.values()}
        form |= {left.model, left.backend, right.model, right.backend}
        shown = [self._transcript, self._notice, self._message, self._send, self._stop]
        on([self._send.click, self._message.submit], self._ask, form, shown)
        on(self._stop.click, _stop, self.turns)
        on(clear.click, _clear, self.turns, [self.turns, self._transcript])
        on(unload.click, self._unload, self.turns, self._notice)
        on([left.model.input, right.model.input], lambda: True, outputs=self._chosen)
        on(tab.select, _model_choices, [self._chosen, self.turns], [left.model, right.model])

    def _settings(self) -> None:
        self._system = gr.Textbox(label="System prompt", info="Standing instructions for both models.", max_lines=8)
        with gr.Row():
            temperature = gr.Slider(
                0,
                2,
                _DEFAULT.temperature,
                step=0.05,
                label="Temperature",
                info="0 always takes the likeliest word, which makes the fairest comparison.",
            )
            top_p = gr.Slider(
                0.05,
                1,
                _DEFAULT.top_p,
                step=0.01,
                label="Top-p",
                info="Draws only from words that together hold this much probability.",
            )
        with gr.Row():
            top_k = gr.Slider(
                0, 200, _DEFAULT.top_k, step=1, label="Top-k", info="Draws only from this many words; 0 is no limit."
            )
            penalty = gr.Slider(
                1,
                2,
                _DEFAULT.repetition_penalty,
                step=0.01,
                label="Repetition penalty",
                info="Above 1 discourages repeats.",
            )
        with gr.Row():
            max_tokens = gr.Number(_DEFAULT.max_tokens, label="Longest reply, in tokens")
            seed = gr.Textbox(label="Seed", placeholder="Random", max_lines=1, max_length=20)
            self._context = context_field("Longest conversation")
        self._sampling = {
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "repetition_penalty": penalty,
            "max_tokens": max_tokens,
            "seed": seed,
        }

    def open_result(self, turns: list[Turn], event: gr.EventData) -> object:
        """Values for `pairing` that start a conversation with a result beside its original."""
        result = find_result(event.value)
        return (*_pair(result), True, *_clear(turns)) if result else gr.skip()

    def _ask(self, form: Form) -> Iterator[Form]:
        turns = form[self.turns]
        sides = [ChatModel(form[side.model] or "", form[side.backend], form[self._context]) for side in self._sides]
        settings = {name: form[field] for name, field in self._sampling.items()}
        seed = (settings["seed"] or "").strip()
        settings["seed"] = int(seed) if seed.isdecimal() else seed or None
        try:
            sampling = Sampling(**settings)
            turn = self._room.ask(turns, form[self._message] or "", sides, form[self._system] or "", sampling)
        except QuantUIError as error:
            yield {self._notice: notice(error)}
            return
        turns.append(turn)
        try:
            yield {self._transcript: render("chat", turns=turns), self._notice: "", self._message: ""} | self._busy(
                True
            )
            while not turn.finished.wait(_REDRAW_SECONDS):
                yield {self._transcript: render("chat", turns=turns)} | self._busy(True)
        except GeneratorExit:  # The page was closed.
            turn.stop.set()
            raise
        yield {self._transcript: render("chat", turns=turns)} | self._busy(False)

    def _busy(self, busy: bool) -> Form:
        return {self._send: gr.update(interactive=not busy), self._stop: gr.update(interactive=busy)}

    def _unload(self, turns: list[Turn]) -> str:
        _stop(turns)
        self._room.unload()
        return render(
            "aside", message="The models are unloaded and their memory is free. The next message loads them again."
        )


def _side(name: str) -> _Side:
    with gr.Row(elem_classes="side"):
        return _Side(
            gr.Dropdown([], value="", allow_custom_value=True, label=f"{name} model", scale=3, min_width=200),
            gr.Dropdown(BACKEND_NAMES, label=f"{name} backend", filterable=False, scale=1, min_width=110),
        )


def _pair(result: Result | None) -> tuple[str, str]:
    return (result.name, result.source) if result else (SUGGESTED_MODEL, "")


def _model_choices(chosen: bool, turns: list[Turn]) -> list[Any]:
    results = list_results()
    names = [*(result.name for result in results), *(result.source for result in results), SUGGESTED_MODEL]
    choices = [*((name, name) for name in dict.fromkeys(names)), ("No model", "")]
    if chosen or turns:
        return [gr.update(choices=choices), gr.update(choices=choices)]
    return [gr.update(choices=choices, value=name) for name in _pair(next(iter(results), None))]


def _stop(turns: list[Turn]) -> None:
    if turns and not turns[-1].finished.is_set():
        turns[-1].stop.set()


def _clear(turns: list[Turn]) -> tuple[list[Turn], str]:
    _stop(turns)
    turns.clear()  # In place, so that a reply still streaming does not draw them again.
    return turns, render("chat", turns=turns)
