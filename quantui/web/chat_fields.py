"""The controls that say how the models answer."""

from contextlib import suppress
from typing import Any

import gradio as gr

from quantui.core.paths import unquote
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.reply import DEFAULT_MAX_TOKENS, KV_BITS, Sampling, check_drafting
from quantui.jobs.caller import Limits
from quantui.jobs.chat import REPLY_TOKENS, ChatOptions
from quantui.jobs.chat_store import SavedChat
from quantui.jobs.conversation import SIDE_NAMES, ChatModel
from quantui.web.chat_sides import Sides
from quantui.web.chat_steering import SteeringFields, reasoning_field
from quantui.web.chats import PaneEvent
from quantui.web.parts import Form, line, on, show_changes

_OWN = "The model's own"
_CONTEXTS = [2**power for power in range(9, 21)]


class ChatSettings:
    def __init__(self, sides: Sides, limits: Limits | None) -> None:
        self._sides = sides
        with gr.Accordion("Chat settings", open=False, elem_classes="fold") as self._general_fold:
            self._sampling_fields(limits)
            self._engine_fields(limits)
        with gr.Accordion("Tools and format", open=False, elem_classes="fold") as self._steering_fold:
            self._steering = SteeringFields(self._reasoning, limits)
        # Trust is given to these models' code, and must not pass to the next that is named.
        changes = [self._draft.change, *(model.change for model in sides.models)]
        on(changes, None, outputs=self.own_code, js="() => false")

    def _sampling_fields(self, limits: Limits | None) -> None:
        with gr.Row():
            info = "Standing instructions for both models."
            self.system = gr.Textbox(label="System prompt", info=info, max_lines=8, scale=2, min_width=280)
            self._reasoning = reasoning_field()
            self._reasoning.scale, self._reasoning.min_width = 1, 280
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
                    f"{DEFAULT_MAX_TOKENS}" if limits else f"{_OWN}, or {REPLY_TOKENS}",
                ),
                "seed": _number_field("Seed", "The same one repeats a reply.", "A new one for each message"),
            }
            longest = "The most allowed here" if limits else "As memory allows"
            self._context = gr.Dropdown(
                [(longest, AUTO_CONTEXT), *((f"{tokens:,} tokens", tokens) for tokens in _CONTEXTS)],
                label="Longest conversation",
                info="Past it, early turns are left out.",
                filterable=False,
                min_width=220,
            )
        self._stop = gr.Textbox(
            label="Stop strings", info=r"A reply ends before any of these. One to a line; \n is a line break.", lines=2
        )

    def _engine_fields(self, limits: Limits | None) -> None:
        with gr.Row():
            for backend in self._sides.backends:
                backend.render()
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

    def count_changes(self, filled: Any, revision: gr.Textbox) -> None:
        """In the name of each fold. `filled` and `revision` tell of changes made before the fields are drawn."""
        for fold, named in ((self._general_fold, self._general), (self._steering_fold, self._steering.folded)):
            folded = [*named.values()]
            for events in (filled.then, [field.change for field in (*folded, revision)]):
                show_changes(events, fold, folded)

    @property
    def _general(self) -> dict[str, Any]:
        others = {"context": self._context, "stop": self._stop, "own_code": self.own_code}
        engine = {"kv_bits": self._kv_bits, "speculation": self._speculation, "draft": self._draft}
        backends = {f"{side}_backend": each for side, each in zip(SIDE_NAMES, self._sides.backends, strict=True)}
        return {"system": self.system, "reasoning": self._reasoning, **self._numbers, **others, **engine, **backends}

    @property
    def kept(self) -> dict[str, Any]:
        """The fields that outlast a reload."""
        return {
            **{f"{side}_model": model for side, model in zip(SIDE_NAMES, self._sides.models, strict=True)},
            "automatic": self._sides.automatic,
            **{name: field for name, field in self._general.items() if field is not self.own_code},
            **self._steering.folded,
        }

    @property
    def written(self) -> list[gr.Textbox]:
        return [self.system, *self._steering.written]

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
        running["chat_template"] = self._steering.template(form)
        sides = [
            ChatModel(form[model] or "", form[backend], form[self._context], bool(form[self.own_code]), **running)
            for model, backend in zip(self._sides.models, self._sides.backends, strict=True)
        ]
        return ChatOptions(sides, form[self.system] or "", sampling, call.caller, self._steering.read(form))

    def as_in(self, chat: SavedChat) -> Form:
        """The values with which a conversation goes on as it was. A model's code is never trusted unasked."""
        turn, sides = chat.turns[-1], self._sides
        answers = {side: answer for each in chat.exchange for side, answer in each.answers.items()}
        numbers = {field: getattr(chat.sampling, name) for name, field in self._numbers.items()}
        values: Form = {field: "" if number is None else str(number) for field, number in numbers.items()}
        values |= dict.fromkeys(sides.models, "") | {
            sides.automatic: False,
            self.own_code: False,
            self.system: turn.system,
        }
        values[self._stop] = "\n".join(each.replace("\n", r"\n") for each in chat.sampling.stop)
        for side, answer in answers.items():
            values |= {sides.models[side]: answer.name, sides.backends[side]: answer.model.backend}
            values |= {self._context: answer.model.context, self._kv_bits: answer.model.kv_bits}
            values[self._speculation] = answer.model.speculation
        values[self._draft] = next(filter(None, (answer.model.draft for answer in answers.values())), "")
        return values | self._steering.as_in(turn)


def _number_field(label: str, info: str, placeholder: str = _OWN) -> gr.Textbox:
    return line(label, info, placeholder, max_length=24, min_width=220)


def _number(typed: str) -> Any:
    """Other text is passed on: `Sampling` refuses it, and names the range."""
    with suppress(ValueError):
        return int(typed)
    with suppress(ValueError):
        return int(number) if (number := float(typed)).is_integer() else number
    return typed.strip() or None
