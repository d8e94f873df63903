"""Chat: two models side by side, answering the same messages."""

import secrets
from contextlib import suppress

import gradio as gr
from gradio.events import Dependency

from quantui.core import pictures
from quantui.core.errors import QuantUIError
from quantui.core.units import format_size
from quantui.jobs import chat_actions
from quantui.jobs.caller import Limits
from quantui.jobs.chat import ChatService
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS, SavedChat
from quantui.jobs.disagreement import LEVELS
from quantui.jobs.results import find_result
from quantui.web.chat_batch import Batch
from quantui.web.chat_fields import ChatSettings
from quantui.web.chat_sides import Sides
from quantui.web.chat_uploads import take_upload
from quantui.web.chat_visits import MESSAGE_FORM, SETTINGS_FORM
from quantui.web.chats import Pane, PaneEvent, library_view, patched_view
from quantui.web.kept_form import keep_form
from quantui.web.parts import Form

_REDRAW_SECONDS = 0.25  # Drawing shares the CPU with the model being timed.
_TURN_EVENTS = ("again", "revise", "resend", "give_results", "older", "newer")
_EVENTS = (*_TURN_EVENTS, "suggest", "colour", "restart", "browse", "release", "add_pictures", "drop_picture")
_STARTERS = (
    "Explain why the sky is blue, in three sentences.",
    "Write a Python function that tests whether a number is prime.",
    "A train goes 150 km in 2 hours. How far does it go in 5?",
)
_WORDS = {"starters": _STARTERS, "levels": LEVELS}


class ChatTab:
    def __init__(self, page: gr.Blocks, tab: gr.Tab, service: ChatService, limits: Limits | None) -> None:
        self._service = service
        most = min(pictures.MAX_BYTES, limits.upload_bytes if limits else pictures.MAX_BYTES)
        taken = {"suffixes": pictures.SUFFIXES, "mostBytes": most, "mostPictures": pictures.MAX_PICTURES}
        self._most_picture_bytes = most
        with gr.Row(elem_id="chat-layout"):
            library = library_view("library", "find", "restart", "browse")
            with gr.Column(elem_id="conversation", min_width=0):
                self._sides = sides = Sides(tab)
                transcript = patched_view("transcript", _EVENTS, "chat_transcript", "chat_pictures", **taken)
                with gr.Row(elem_id="composer"):
                    gr.Button("Attach pictures", elem_id="attach")
                    self._message = gr.Textbox(label="Message", show_label=False, placeholder="Message", max_lines=8)
                    send = gr.Button("Send", variant="primary", elem_id="send")
                    stop = gr.Button("Stop", interactive=False)
        self._pane = pane = Pane(page, "chat", CONVERSATIONS, transcript, library, lambda _: _WORDS, _REDRAW_SECONDS)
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
        self._settings.count_changes(filled, self._revision)

        settings = self._settings.fields
        pane.attach(send, stop)
        pane.when_idle = self._compare
        pane.on(filled.then, self._restore, [self._coloured])
        pane.on(tab.select, lambda call: None)
        asking = [self._message, *settings], [self._message, sides.automatic, self._revision]
        pane.on([send.click, self._message.submit], self._send, *asking, trigger_mode="once")
        pane.on(transcript.suggest, lambda call: self._ask(call, call.value), *asking, trigger_mode="once")
        pane.on(transcript.again, self._retry, settings, trigger_mode="once")
        pane.on(transcript.resend, self._resend, settings, trigger_mode="once")
        pane.on(transcript.give_results, self._give_results, settings, trigger_mode="once")
        pane.on(transcript.revise, lambda call: setattr(call.showing, "editing", call.value))
        pane.on(transcript.older, lambda call: _show_version(call, -1))
        pane.on(transcript.newer, lambda call: _show_version(call, 1))
        pane.on(transcript.add_pictures, self._attach)
        pane.on(transcript.drop_picture, _detach)
        pane.on(transcript.colour, self._colour, writes=[self._coloured])
        pane.on(library.open, self._open, settings, [*settings, self._revision])
        pane.on(library.find, lambda call: setattr(call.showing, "query", call.value))
        pane.on([transcript.browse, library.browse], lambda call: setattr(call.showing, "listing", bool(call.value)))
        pane.on([transcript.restart, library.restart], _restart)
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
        attached = [each.picture for each in call.showing.attached]
        chat_actions.send(self._service, chat, prompt, self._settings.read(call), attached)
        call.showing.chat, call.showing.attached, call.showing.wants_colours = chat, [], True
        return self._chosen()

    def _retry(self, call: PaneEvent) -> None:
        chat_actions.retry(self._service, _open_chat(call), call.value, self._settings.read(call))
        call.showing.wants_colours = True

    def _resend(self, call: PaneEvent) -> None:
        prompt, left_out = "".join(call.typed("prompt")), call.typed("left_out")
        chat_actions.retry(self._service, _open_chat(call), call.value, self._settings.read(call), prompt, left_out)
        call.showing.editing, call.showing.wants_colours = "", True

    def _give_results(self, call: PaneEvent) -> None:
        options = self._settings.read(call)
        chat_actions.give_results(self._service, _open_chat(call), call.value, call.typed("result"), options)
        call.showing.editing, call.showing.wants_colours = "", True

    def _attach(self, call: PaneEvent) -> None:
        """Those that can be taken are, whatever is wrong with the others."""
        showing, faults = call.showing, []
        most = format_size(self._most_picture_bytes)
        for name in call.typed("too_large"):
            faults.append(f"{name:.200} is over the limit of {most}. Scale it down, or save it as a JPEG.")
        for upload in call.items("uploads"):
            try:
                attached = [*showing.attached, take_upload(upload)]
                chat_actions.admit_pictures(showing.chat, [each.picture for each in attached], call.caller)
                showing.attached = attached
            except QuantUIError as error:
                faults.append(str(error))
        if faults:
            raise QuantUIError("\n".join(dict.fromkeys(faults)))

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
        changes = self._settings.as_in(self._pane.open(call))
        call.showing.wants_colours = True
        saved = {text for entry in CONVERSATIONS.entries(call.caller) for text in entry.written}
        unsent = [field for field in self._settings.written if (call.form[field] or "").strip()]
        if unsent := [field for field in unsent if call.form[field] not in saved]:
            changes = {field: value for field, value in changes.items() if field not in unsent}
            names = " and ".join(str(field.label) for field in unsent)
            call.showing.aside = f"What you typed under {names} is kept, and is not this conversation's."
        return changes | self._chosen()

    def _unload(self, call: PaneEvent) -> None:
        for store in (CONVERSATIONS, BATCHES):
            store.stop(call.caller.owner)
        self._service.unload(call.caller.owner)
        call.showing.wants_colours = False
        call.showing.aside = "The models are unloaded. The next message loads them again."


def _restart(call: PaneEvent) -> None:
    call.showing.chat, call.showing.listing = None, False


def _open_chat(call: PaneEvent) -> SavedChat:
    if call.showing.chat is None:
        raise QuantUIError("That conversation has been deleted. Start a new one.")
    return call.showing.chat


def _show_version(call: PaneEvent, step: int) -> None:
    chat_actions.show_version(_open_chat(call), call.value, step)
    call.showing.wants_colours = True


def _detach(call: PaneEvent) -> None:
    call.showing.attached = [each for each in call.showing.attached if each.picture.digest != call.value]
