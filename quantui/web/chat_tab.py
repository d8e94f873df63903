"""Chat: two models side by side, answering the same messages."""

import secrets
from contextlib import suppress

import gradio as gr
from gradio.events import Dependency

from quantui.core.errors import QuantUIError
from quantui.jobs import chat_actions
from quantui.jobs.caller import Limits
from quantui.jobs.chat import ChatService
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS
from quantui.jobs.disagreement import LEVELS
from quantui.jobs.results import find_result
from quantui.web.chat_batch import Batch
from quantui.web.chat_fields import ChatSettings
from quantui.web.chat_sides import Sides
from quantui.web.chat_visits import MESSAGE_FORM, SETTINGS_FORM
from quantui.web.chats import Pane, PaneEvent
from quantui.web.kept_form import keep_form
from quantui.web.parts import Form, show_changes

_REDRAW_SECONDS = 0.25  # Drawing shares the CPU with the model being timed.
_EVENTS = ("suggest", "regenerate", "colour", "restart", "browse", "release")
_STARTERS = (
    "Explain why the sky is blue, in three sentences.",
    "Write a Python function that tests whether a number is prime.",
    "A train goes 150 km in 2 hours. How far does it go in 5?",
)
_WORDS = {"starters": _STARTERS, "levels": LEVELS}


class ChatTab:
    def __init__(self, page: gr.Blocks, tab: gr.Tab, service: ChatService, limits: Limits | None) -> None:
        self._service = service
        self._sides = sides = Sides(tab)
        self._pane = pane = Pane(page, "chat", "transcript", CONVERSATIONS, _EVENTS, lambda _: _WORDS, _REDRAW_SECONDS)
        with gr.Row(elem_id="composer"):
            self._message = gr.Textbox(
                label="Message", show_label=False, placeholder="Ask both models something", max_lines=8
            )
            send, stop = gr.Button("Send", variant="primary"), gr.Button("Stop", interactive=False)
        with gr.Accordion("Chat settings", open=False, elem_classes="fold") as fold:
            self._settings = ChatSettings(sides, limits)
        with gr.Accordion("Run a file of prompts", open=False, elem_classes="fold"):
            Batch(page, service, self._settings, limits)
        self._coloured = gr.Checkbox(visible="hidden")
        self._revision = gr.Textbox(visible="hidden")
        """Changed to have the settings kept, since a field that is set before it is drawn reports no change."""

        # A form of its own, so that a setting changed in one window does not replace what was typed in another.
        keep_form(page, MESSAGE_FORM, {"message": self._message})
        hidden = {"coloured": self._coloured, "revision": self._revision}
        filled = keep_form(page, SETTINGS_FORM, self._settings.kept | hidden)
        sides.choose_after(filled)
        folded = [*self._settings.folded.values()]
        for events in (filled.then, [field.change for field in (*folded, self._revision)]):
            show_changes(events, fold, folded)

        transcript, settings = pane.view, self._settings.fields
        pane.attach(send, stop)
        pane.when_idle = self._compare
        pane.on(filled.then, self._restore, [self._coloured])
        pane.on(tab.select, lambda call: None)
        asking = [self._message, *settings], [self._message, sides.automatic, self._revision]
        pane.on([send.click, self._message.submit], self._send, *asking, trigger_mode="once")
        pane.on(transcript.suggest, lambda call: self._ask(call, call.value), *asking, trigger_mode="once")
        pane.on(transcript.regenerate, self._regenerate, settings, trigger_mode="once")
        pane.on(transcript.colour, self._colour, writes=[self._coloured])
        pane.on(transcript.open, self._open, settings, [*settings, self._revision])
        pane.on(transcript.browse, lambda call: setattr(call.showing, "listing", not call.showing.listing))
        pane.on(transcript.restart, _restart)
        pane.on(transcript.release, self._unload)
        self.arrival = self._arrive, pane.inputs, [*sides.models, sides.automatic, self._settings.own_code]
        self._asking = asking

    def follow(self, opened: Dependency) -> None:
        """`opened` is the event that opens the tab after an `arrival`."""
        self._sides.offer_choices(opened.then)
        self._pane.on(opened.then, self._settle_in, *self._asking)

    def _restore(self, call: PaneEvent) -> None:
        call.showing.coloured, call.showing.wants_colours = bool(call.form[self._coloured]), call.showing.busy

    def _arrive(self, form: Form, event: gr.EventData, request: gr.Request) -> object:
        call = self._pane.call(form, event, request)
        result = find_result(call.value, call.caller.owner)
        if result is None:
            return gr.skip()
        _restart(call)
        call.showing.queued = str(getattr(event, "prompt", "") or "")
        return result.models[0].name, result.source, False, False

    def _settle_in(self, call: PaneEvent) -> Form:
        prompt, call.showing.queued = call.showing.queued, ""
        if prompt:
            return self._ask(call, prompt)
        if not call.caller.public:  # There, loading unasked would slow someone else's reply.
            with suppress(QuantUIError):
                self._service.prepare(self._settings.read(call))
        return self._chosen()

    def _chosen(self) -> Form:
        return {self._sides.automatic: False, self._revision: secrets.token_hex(4)}

    def _send(self, call: PaneEvent) -> Form:
        return self._ask(call, call.form[self._message] or "") | {self._message: ""}

    def _ask(self, call: PaneEvent, prompt: str) -> Form:
        chat = call.showing.chat or CONVERSATIONS.new(call.caller)
        chat_actions.send(self._service, chat, prompt, self._settings.read(call))
        call.showing.chat, call.showing.listing, call.showing.wants_colours = chat, False, True
        return self._chosen()

    def _regenerate(self, call: PaneEvent) -> None:
        if chat := call.showing.chat:
            if call.value != str(len(chat.turns)):
                raise QuantUIError("Another window has added to this conversation. Read on, then press Regenerate.")
            chat_actions.regenerate(self._service, chat, self._settings.read(call))
            call.showing.wants_colours = True

    def _colour(self, call: PaneEvent) -> Form:
        showing = call.showing
        showing.coloured, showing.wants_colours = not showing.coloured, True
        for turn in showing.chat.turns if showing.chat else ():
            if turn.disagreement and turn.disagreement.error:  # Its cause may have been mended.
                turn.disagreement = None
        return {self._coloured: showing.coloured}

    def _compare(self, call: PaneEvent) -> None:
        showing = call.showing
        if showing.coloured and showing.wants_colours and showing.chat:
            showing.wants_colours = False
            chat_actions.compare(self._service, showing.chat, call.caller)

    def _open(self, call: PaneEvent) -> Form:
        chat, system = self._pane.open(call), self._settings.system
        call.showing.wants_colours = True
        changes, typed = self._settings.as_in(chat), call.form[system] or ""
        if typed.strip() and all(entry.system != typed for entry in CONVERSATIONS.entries(call.caller)):
            del changes[system]
            call.showing.aside = (
                "Chat settings keep the system prompt that you typed, which is not this conversation's."
            )
        return changes | self._chosen()

    def _unload(self, call: PaneEvent) -> None:
        for store in (CONVERSATIONS, BATCHES):
            store.stop(call.caller.owner)
        self._service.unload(call.caller.owner)
        call.showing.wants_colours = False
        call.showing.aside = "The models are unloaded. The next message loads them again."


def _restart(call: PaneEvent) -> None:
    call.showing.chat, call.showing.listing = None, False
