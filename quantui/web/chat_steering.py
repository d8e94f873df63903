"""The controls for tools, for the form of the answer, and for the chat template."""

from typing import Any

import gradio as gr

from quantui.jobs.caller import Limits
from quantui.jobs.chat_steering import CONSTRAINT_NAMES, ConstraintKind, Steering
from quantui.jobs.conversation import Turn
from quantui.web.parts import Form, segments

_REASONING = {"auto": None, "on": True, "off": False}
_FREE = "text"
_TOOL = """[{
  "name": "get_weather",
  "description": "The weather in a city now.",
  "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
}]"""


def reasoning_field() -> gr.Radio:
    choices = [("The model's own", "auto"), ("On", "on"), ("Off", "off")]
    return segments(choices, "Reasoning", "Whether a model that can think first does.")


class SteeringFields:
    def __init__(self, reasoning: gr.Radio, limits: Limits | None) -> None:
        self._reasoning = reasoning
        with gr.Row():
            info = "Functions that the models may call, in JSON. You type each call's result; nothing is run."
            self._tools = _code("Tools", info, _TOOL, 8)
            with gr.Column(min_width=280):
                kinds = [(name[0].upper() + name[1:], kind) for kind, name in CONSTRAINT_NAMES.items()]
                self._kind = segments([("Free text", _FREE), *kinds], "Form of the answer")
                info = "A grammar is in GBNF or Lark. Free text ignores this."
                self._constraint = _code("Schema, regex or grammar", info, '{"type": "object"}', 4)
        info = "In Jinja, for both sides. Changing it loads the models again."
        self._template = _code("Chat template", info, "The model's own", 2, visible=limits is None)

    @property
    def folded(self) -> dict[str, Any]:
        return {"tools": self._tools, "kind": self._kind, "constraint": self._constraint, "template": self._template}

    def read(self, form: Form) -> Steering:
        kind: ConstraintKind = "" if form[self._kind] == _FREE else form[self._kind]
        constraint = (form[self._constraint] or "") if kind else ""
        return Steering(_REASONING[form[self._reasoning]], form[self._tools] or "", kind, constraint)

    def template(self, form: Form) -> str | None:
        return typed if (typed := form[self._template] or "").strip() else None

    def as_in(self, turn: Turn) -> Form:
        steering = turn.steering
        return {
            self._reasoning: next(name for name, switch in _REASONING.items() if switch is steering.reasoning),
            self._tools: steering.tools,
            self._kind: steering.kind or _FREE,
            self._constraint: steering.constraint,
            self._template: next(iter(turn.answers.values())).model.chat_template or "",
        }

    @property
    def written(self) -> list[gr.Textbox]:
        """The fields whose text may have taken long to write."""
        return [self._tools, self._constraint, self._template]


def _code(label: str, info: str, placeholder: str, lines: int, **options: Any) -> gr.Textbox:
    exact = gr.InputHTMLAttributes(spellcheck=False, autocapitalize="off", autocorrect="off")
    options |= {"lines": lines, "max_lines": 16, "min_width": 280, "html_attributes": exact, "elem_classes": "source"}
    return gr.Textbox(label=label, info=info, placeholder=placeholder, **options)
