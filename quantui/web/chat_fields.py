"""The controls that say which models answer, and how."""

from dataclasses import dataclass
from typing import Any

import gradio as gr

from quantui.jobs.chat import Setup
from quantui.jobs.chat_worker import ChatModel
from quantui.jobs.preflight import Limits
from quantui.runtime.reply import Sampling
from quantui.web.chats import caller_of
from quantui.web.parts import context_field
from quantui.web.visitor import Visitor

_DEFAULT = Sampling()

Form = dict[Any, Any]


@dataclass(frozen=True)
class Side:
    model: gr.Dropdown
    backend: gr.Dropdown


def side_fields(name: str) -> Side:
    with gr.Row(elem_classes="side"):
        return Side(
            gr.Dropdown([], value="", allow_custom_value=True, label=f"{name} model", scale=3, min_width=200),
            # The others are added when the tab opens: Gradio's list breaks if it shrinks while open.
            gr.Dropdown(["auto"], label=f"{name} backend", filterable=False, scale=1, min_width=110),
        )


class ChatSettings:
    def __init__(self, sides: tuple[Side, Side], limits: Limits | None) -> None:
        self._sides = sides
        self._system = gr.Textbox(label="System prompt", info="Standing instructions for both models.", max_lines=8)
        with gr.Row():
            self._sliders = {
                "temperature": _slider(
                    "Temperature", 0, 2, 0.05, _DEFAULT.temperature, "0 always takes the likeliest token."
                ),
                "top_p": _slider(
                    "Top-p", 0.05, 1, 0.01, _DEFAULT.top_p, "Draws from tokens that hold this much probability."
                ),
            }
        with gr.Row():
            self._sliders |= {
                "top_k": _slider("Top-k", 0, 200, 1, _DEFAULT.top_k, "Draws from this many tokens; 0 is no limit."),
                "repetition_penalty": _slider(
                    "Repetition penalty", 1, 2, 0.01, _DEFAULT.repetition_penalty, "Above 1 discourages repeats."
                ),
            }
        with gr.Row():
            self._max_tokens = gr.Number(_DEFAULT.max_tokens, label="Longest reply, in tokens")
            self._seed = gr.Textbox(label="Seed", placeholder="A new one for each message", max_lines=1, max_length=20)
            self.context = context_field("Longest conversation")
        self._stop = gr.Textbox(
            label="Stop strings", info=r"A reply ends before any of these. One to a line; \n is a line break.", lines=2
        )
        self._own_code = gr.Checkbox(
            label="Run a model's own Python code",
            info="A few models need it. That code can do whatever you can on this machine.",
            visible=limits is None,
        )

    @property
    def fields(self) -> set[Any]:
        own = {self._system, self._max_tokens, self._seed, self.context, self._stop, self._own_code}
        return {*own, *self._sliders.values(), *(field for side in self._sides for field in vars(side).values())}

    def read(self, form: Form, visitor: Visitor) -> Setup:
        seed: Any = (form[self._seed] or "").strip()  # `Sampling` refuses other text, and names the range.
        sampling = Sampling(
            **{name: form[slider] for name, slider in self._sliders.items()},
            max_tokens=form[self._max_tokens],
            seed=int(seed) if seed.isdecimal() else seed or None,
            stop=tuple(line.replace(r"\n", "\n") for line in (form[self._stop] or "").splitlines() if line.strip()),
        )
        sides = [
            ChatModel(form[side.model] or "", form[side.backend], form[self.context], bool(form[self._own_code]))
            for side in self._sides
        ]
        return Setup(sides, form[self._system] or "", sampling, caller_of(visitor))


def _slider(label: str, lowest: float, highest: float, step: float, value: float, info: str) -> gr.Slider:
    return gr.Slider(lowest, highest, value, step=step, label=label, info=info, min_width=280)
