"""The wizard's first step: naming a model, searching for one, and the Hub token that a gated one needs."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.planning.suggestions import Offers, offers_for
from quantui.sources.hub import using_token
from quantui.web.live_view import LiveView
from quantui.web.parts import Form, button_value, heading, line, notice, on, render, show_changes, view
from quantui.web.visitor import caller_of, keep_token

_MAX_NAME = 4096
# Gradio's own `input` event follows key presses, so it misses a name that is pasted.
_REPORT_EDITS = """
document.addEventListener("input", ({ target }) => target.closest("#model-name") && trigger("edit"));
"""


class ModelPicker:
    def __init__(self, page: gr.Blocks, public: bool) -> None:
        heading(
            "Which model should be made smaller?",
            "Quantizing stores a model's weights in fewer bits, so it needs less memory and answers faster. "
            "Nothing large is downloaded until you start.",
        )
        self.name = gr.Textbox(
            label="Model name" if public else "Model name or folder",
            placeholder="Search the Hub, or paste a name" + ("" if public else " or a path"),
            max_lines=1,
            max_length=_MAX_NAME,
            elem_id="model-name",
            html_attributes=gr.InputHTMLAttributes(spellcheck=False, autocomplete="off", autocapitalize="off"),
        )
        self.notice = view(elem_id="model-notice", script=_REPORT_EDITS)
        first = render("offers", offers=offers_for("", folders=False), browse=not public, problem="")
        self.offers = view(first, "offers", events=["pick", "browse"])
        self.renamings = [self.notice.edit, self.offers.pick, self.offers.browse]
        """The user's own changes of the name, unlike those of a restored form."""
        with gr.Accordion("Base of a LoRA adapter", open=False, elem_classes="fold") as self._fold:
            self.base = line(
                "Base model",
                "Only for an adapter whose base has moved: the model that it was trained on.",
                "A Hub name" + ("" if public else " or a folder"),
                max_length=_MAX_NAME,
            )
        self.count_changes_after(self.base.change)
        with gr.Accordion("Token for a gated or private model", open=False, elem_classes="fold"):
            with gr.Row(elem_classes="inline"):
                token = gr.Textbox(
                    label="Hugging Face token",
                    info="Kept in the app's memory for you alone, and never written to disk.",
                    type="password",
                    max_length=_MAX_NAME,
                )
                keep = gr.Button("Use token")
            status = view(elem_id="token", events=["forget"])

        # The last offers stay until the next arrive, so that the list does not blink at each key.
        LiveView([self.name], {self.offers: gr.skip()}).ask(self.name.change, self._search)
        # A base is one adapter's, and must not pass to the next model that is named.
        self.count_changes_after(
            on(self.renamings, None, outputs=self.base, js="() => ''", trigger_mode="multiple").then
        )
        on(self.offers.browse, button_value, outputs=self.name)
        on([keep.click, token.submit], _keep, token, [token, status])
        on(status.forget, _forget, outputs=status)
        on(page.load, _token_status, outputs=status)

    def count_changes_after(self, event: Any) -> None:
        show_changes(event, self._fold, [self.base])

    def given_base(self, form: Form) -> str | None:
        return unquote(form[self.base] or "") or None

    def _search(self, form: Form, request: gr.Request) -> Iterator[Form]:
        caller, typed, problem = caller_of(request), form[self.name] or "", ""
        try:
            with using_token(caller.hub_token):
                offers = offers_for(typed, folders=not caller.public)
        except QuantUIError as error:
            offers, problem = Offers("", []), str(error)
        yield {self.offers: render("offers", offers=offers, browse=not caller.public and not typed, problem=problem)}


def _keep(token: str | None, request: gr.Request) -> tuple[Any, str]:
    try:
        with using_token(token):  # Refuses what could not be one.
            if typed := unquote(token or ""):
                keep_token(request, typed)
    except QuantUIError as error:
        return gr.skip(), notice(error)
    return "", _token_status(request)


def _forget(request: gr.Request) -> str:
    keep_token(request, "")
    return _token_status(request)


def _token_status(request: gr.Request) -> str:
    return render("token", visitor=caller_of(request))
