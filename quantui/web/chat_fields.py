"""The controls that say how the models answer."""

from contextlib import suppress
from typing import Any

import gradio as gr

from quantui.core.paths import unquote
from quantui.engine.reply import DEFAULT_MAX_TOKENS, KV_BITS, Sampling, check_drafting
from quantui.jobs.caller import Limits
from quantui.jobs.chat import ChatOptions
from quantui.jobs.chat_store import SavedChat
from quantui.jobs.conversation import ChatModel
from quantui.web.chat_sides import SIDE_NAMES, Sides
from quantui.web.chats import PaneEvent
from quantui.web.parts import Form, context_field, line, on

_OWN = "The model's own"


class ChatSettings:
    def __init__(self, sides: Sides, limits: Limits | None) -> None:
        self._sides = sides
        self.system = gr.Textbox(label="System prompt", info="Standing instructions for both models.", max_lines=8)
        # Text fields, since Gradio's sliders and number fields cannot be left empty.
        with gr.Row():
            self._numbers = {
                "temperature": _number_field("Temperature", "0 always takes the likeliest token."),
                "top_p": _number_field("Top-p", "Draws from this much of the probability."),
                "top_k": _number_field("Top-k", "Draws from this many tokens; 0 is no limit."),
                "min_p": _number_field("Min-p", "The least chance, against the likeliest's."),
            }
        with gr.Row():
            self._numbers |= {
                "repetition_penalty": _number_field("Repetition penalty", "Above 1 discourages repeats."),
                "max_tokens": _number_field(
                    "Longest reply, in tokens",
                    "A longer one is cut off.",
                    f"{DEFAULT_MAX_TOKENS}" if limits else f"{_OWN}, or {DEFAULT_MAX_TOKENS}",
                ),
                "seed": _number_field("Seed", "The same one repeats a reply.", "A new one for each message"),
            }
            self._context = context_field("Longest conversation")
            self._context.info, self._context.min_width = "Earlier turns are left out.", 220
        self._stop = gr.Textbox(
            label="Stop strings", info=r"A reply ends before any of these. One to a line; \n is a line break.", lines=2
        )
        with gr.Row():
            self._kv_bits = gr.Dropdown(
                [(f"{bits} bits", bits) for bits in KV_BITS],
                label="KV cache",
                info="8 bits halve a conversation's memory.",
                filterable=False,
                min_width=220,
            )
            self._speculation = gr.Dropdown(
                [("On", True), ("Off", False)],
                label="Speculative decoding",
                info="Checks guesses. The reply is the same.",
                filterable=False,
                min_width=220,
            )
            self._draft = line(
                "Draft model",
                "A smaller one of the same family, which makes guesses.",
                "None; or a result, a Hub name or a folder",
                min_width=220,
                scale=2,
                visible=limits is None,
            )
        self.own_code = gr.Checkbox(
            label="Trust the model's own code",
            info="A few models need it. Their Python can do whatever you can on this machine.",
            visible=limits is None,
        )
        # Trust is given to these models' code, and must not pass to the next that is named.
        changes = [self._draft.change, *(model.change for model in sides.models)]
        on(changes, None, outputs=self.own_code, js="() => false")

    @property
    def folded(self) -> dict[str, Any]:
        others = {"context": self._context, "stop": self._stop, "own_code": self.own_code}
        engine = {"kv_bits": self._kv_bits, "speculation": self._speculation, "draft": self._draft}
        return {"system": self.system, **self._numbers, **others, **engine}

    @property
    def kept(self) -> dict[str, Any]:
        """The fields that outlast a reload."""
        sides = self._sides
        return {
            **{f"{side}_model": model for side, model in zip(SIDE_NAMES, sides.models, strict=True)},
            **{f"{side}_backend": backend for side, backend in zip(SIDE_NAMES, sides.backends, strict=True)},
            "automatic": sides.automatic,
            **{name: field for name, field in self.folded.items() if field is not self.own_code},
        }

    @property
    def fields(self) -> list[Any]:
        return [*self.kept.values(), self.own_code]

    def read(self, call: PaneEvent) -> ChatOptions:
        form = call.form
        sampling = Sampling(
            **{name: _number(form[field] or "") for name, field in self._numbers.items()},
            stop=tuple(each.replace(r"\n", "\n") for each in (form[self._stop] or "").splitlines() if each.strip()),
        )
        speculation, draft = form[self._speculation], unquote(form[self._draft] or "") or None
        check_drafting(speculation, draft)
        running = {"kv_bits": form[self._kv_bits], "speculation": speculation, "draft": draft}
        sides = [
            ChatModel(form[model] or "", form[backend], form[self._context], bool(form[self.own_code]), **running)
            for model, backend in zip(self._sides.models, self._sides.backends, strict=True)
        ]
        return ChatOptions(sides, form[self.system] or "", sampling, call.caller)

    def as_in(self, chat: SavedChat) -> Form:
        """The values with which a conversation goes on as it was. A model's code is never trusted unasked."""
        turn, sides = chat.turns[-1], self._sides
        numbers = {field: getattr(chat.sampling, name) for name, field in self._numbers.items()}
        values: Form = {field: "" if number is None else str(number) for field, number in numbers.items()}
        values |= dict.fromkeys(sides.models, "") | {
            sides.automatic: False,
            self.own_code: False,
            self.system: turn.system,
        }
        values[self._stop] = "\n".join(each.replace("\n", r"\n") for each in chat.sampling.stop)
        for side, answer in turn.answers.items():
            values |= {sides.models[side]: answer.name, sides.backends[side]: answer.model.backend}
            values |= {self._context: answer.model.context, self._kv_bits: answer.model.kv_bits}
            values[self._speculation] = answer.model.speculation
        values[self._draft] = next(filter(None, (answer.model.draft for answer in turn.answers.values())), "")
        return values


def _number_field(label: str, info: str, placeholder: str = _OWN) -> gr.Textbox:
    return line(label, info, placeholder, max_length=24, min_width=220)


def _number(typed: str) -> Any:
    """Other text is passed on: `Sampling` refuses it, and names the range."""
    with suppress(ValueError):
        return int(typed)
    with suppress(ValueError):
        return int(number) if (number := float(typed)).is_integer() else number
    return typed.strip() or None
