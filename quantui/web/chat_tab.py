"""Chat: two models side by side, answering the same messages."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gradio as gr

from quantui.errors import QuantUIError
from quantui.jobs.chat import ChatRoom
from quantui.jobs.disagreement import LEVELS
from quantui.jobs.preflight import Limits
from quantui.jobs.results import Result, find_result, list_results
from quantui.runtime.backends import list_backends
from quantui.web.chat_batch import Batch
from quantui.web.chat_fields import ChatSettings, Form, side_fields
from quantui.web.chats import Chat, caller_of, kept_chats
from quantui.web.parts import SUGGESTED_MODEL, on, render, view
from quantui.web.visitor import Visitor, visitor_of

_REDRAW_SECONDS = 0.25  # Drawing shares the CPU with the model being timed.
_EVENTS = ("suggest", "regenerate", "colour", "restart", "reopen", "release")
_STARTERS = (
    "Explain why the sky is blue, in three sentences.",
    "Write a Python function that tests whether a number is prime.",
    "A train goes 150 km in 2 hours. How far does it go in 5?",
)
# These buttons vanish once pressed, and the keyboard would be left nowhere.
_BACK_TO_MESSAGE = """
element.addEventListener("click", (event) => {
    if (event.target.closest("[data-then-type]") && matchMedia("(pointer: fine)").matches) {
        document.querySelector("#composer textarea").focus();
    }
});
"""


class ChatTab:
    def __init__(self, tab: gr.Tab, room: ChatRoom, limits: Limits | None) -> None:
        self._room = room
        self._chat = chat = gr.State(Chat())
        with gr.Row(elem_id="sides"):
            self._sides = left, right = side_fields("Left"), side_fields("Right")
        self._transcript = view(transcript_of(Chat(), Visitor("")), "transcript", _EVENTS, _BACK_TO_MESSAGE)
        with gr.Row(elem_id="composer"):
            self._message = gr.Textbox(
                label="Message", show_label=False, placeholder="Ask both models something", max_lines=8
            )
            self._send = gr.Button("Send", variant="primary")
            self._stop = gr.Button("Stop", interactive=False)
        with gr.Accordion("Chat settings", open=False, elem_classes="fold"):
            self._settings = ChatSettings(self._sides, limits)
        with gr.Accordion("Run a file of prompts", open=False, elem_classes="fold"):
            Batch(room, chat, self._settings, limits)

        transcript, models = self._transcript, [left.model, right.model]
        form = {chat, self._message, *self._settings.fields}
        shown = [transcript, self._message, self._send, self._stop]
        on([self._send.click, self._message.submit], self._ask, form, shown)
        on(transcript.suggest, self._ask_suggested, form, shown)
        on(transcript.regenerate, self._regenerate, form, shown)
        on(transcript.colour, self._colour, chat, shown, trigger_mode="multiple")
        on(self._stop.click, Chat.stop, chat)
        on(transcript.restart, _restart, chat, transcript)
        on(transcript.reopen, _reopen, chat, [*models, transcript])
        on(transcript.release, self._unload, chat, transcript)
        on(left.model.input, _follow_left, [chat, *models], right.model)
        on(right.model.input, lambda chat: setattr(chat, "paired", True), chat)
        on(tab.select, _opened, chat, [*models, transcript])
        on(tab.select, _backend_choices, outputs=[left.backend, right.backend])
        self.arrival = self._arrive, chat, [*models, transcript, self._message]
        self.after_arrival = self._settle_in, form, shown

    def _arrive(self, chat: Chat, event: gr.EventData, request: gr.Request) -> object:
        result = find_result(event.value, visitor_of(request).owner)
        if result is None:
            return gr.skip()
        prompt = str(getattr(event, "prompt", "") or "")
        chat.paired, chat.send_on_arrival = True, bool(prompt)
        return *_pair(result), _restart(chat, request), prompt or gr.skip()

    def _settle_in(self, form: Form, request: gr.Request) -> Iterator[Form]:
        chat, visitor = form[self._chat], visitor_of(request)
        if chat.send_on_arrival:
            chat.send_on_arrival = False
            yield from self._ask(form, request)
            return
        if not visitor.public:  # There, loading unasked would slow someone else's reply.
            with suppress(QuantUIError):
                self._room.prepare(self._settings.read(form, visitor))
        yield self._drawn(chat, visitor)

    def _ask(self, form: Form, request: gr.Request) -> Iterator[Form]:
        yield from self._converse(form, request, form[self._message] or "", {self._message: ""})

    def _ask_suggested(self, form: Form, event: gr.EventData, request: gr.Request) -> Iterator[Form]:
        yield from self._converse(form, request, str(event.value), {})

    def _regenerate(self, form: Form, request: gr.Request) -> Iterator[Form]:
        turns = form[self._chat].turns
        yield from self._converse(form, request, turns[-1].prompt if turns else "", {}, replaced=1)

    def _converse(
        self, form: Form, request: gr.Request, prompt: str, once_sent: Form, replaced: int = 0
    ) -> Iterator[Form]:
        chat, visitor = form[self._chat], visitor_of(request)
        earlier = chat.turns[: len(chat.turns) - replaced]
        if not chat.busy:
            try:
                chat.run = self._room.ask(earlier, prompt, self._settings.read(form, visitor))
            except QuantUIError as error:
                yield self._drawn(chat, visitor, error=str(error))
                return
            chat.turns = earlier + chat.run.turns
            chat.keep(visitor.owner)
            yield self._drawn(chat, visitor) | once_sent
        yield from self._follow(chat, visitor)

    def _colour(self, chat: Chat, request: gr.Request) -> Iterator[Form]:
        chat.coloured, visitor = not chat.coloured, visitor_of(request)
        if chat.busy:  # Whoever is following it goes on to the colours.
            yield self._drawn(chat, visitor)
        else:
            chat.run = None
            yield from self._follow(chat, visitor)

    def _follow(self, chat: Chat, visitor: Visitor) -> Iterator[Form]:
        try:
            yield from self._until_finished(chat, visitor)
            if chat.coloured and not chat.busy and not (chat.run and chat.run.stop.is_set()):
                chat.run = self._room.compare(chat.turns, caller_of(visitor))
                yield from self._until_finished(chat, visitor)
        except GeneratorExit:  # The page was closed.
            chat.stop()
            raise
        yield self._drawn(chat, visitor)

    def _until_finished(self, chat: Chat, visitor: Visitor) -> Iterator[Form]:
        run, last = chat.run, ""
        while run and not run.finished.wait(_REDRAW_SECONDS):
            html = transcript_of(chat, visitor)
            # The buttons change only once. An unchanged page is still answered, which is how a closed one is noticed.
            yield {self._transcript: gr.skip() if html == last else html} if last else self._drawn(chat, visitor)
            last = html

    def _drawn(self, chat: Chat, visitor: Visitor, error: str = "") -> Form:
        busy = chat.busy
        return {
            self._transcript: transcript_of(chat, visitor, error=error),
            self._send: gr.update(interactive=not busy),
            self._stop: gr.update(interactive=busy),
        }

    def _unload(self, chat: Chat, request: gr.Request) -> str:
        visitor = visitor_of(request)
        chat.stop()
        chat.stop_batch()
        self._room.unload(visitor.owner)
        return transcript_of(chat, visitor, aside="The models are unloaded. The next message loads them again.")


def transcript_of(chat: Chat, visitor: Visitor, error: str = "", aside: str = "") -> str:
    earlier = None if chat.turns else _last_conversation(visitor)
    words = {"error": error, "aside": aside, "starters": _STARTERS, "levels": LEVELS}
    return render("chat", chat=chat, earlier=earlier, shown=visitor.shown, **words)


def _last_conversation(visitor: Visitor) -> Chat | None:
    return next((chat for chat in kept_chats(visitor.owner) if chat.turns and not chat.busy), None)


def _restart(chat: Chat, request: gr.Request) -> str:
    chat.stop()
    chat.turns = []
    return transcript_of(chat, visitor_of(request))


def _reopen(chat: Chat, request: gr.Request) -> object:
    visitor = visitor_of(request)
    if chat.turns or (earlier := _last_conversation(visitor)) is None:
        return gr.skip(), gr.skip(), transcript_of(chat, visitor)
    chat.turns, chat.paired = list(earlier.turns), True
    chat.keep(visitor.owner)
    answers = chat.turns[-1].answers
    return *(answers[side].name if side in answers else "" for side in (0, 1)), transcript_of(chat, visitor)


def _pair(result: Result | None) -> tuple[str, str]:
    return (result.name, result.source) if result else (SUGGESTED_MODEL, "")


def _follow_left(chat: Chat, left: str, right: str, request: gr.Request) -> object:
    """An original on the right follows the result on the left."""
    chat.paired = True
    sources = {result.name: result.source for result in list_results(visitor_of(request).owner) if result.source}
    return sources[left] if left in sources and right != sources[left] and right in sources.values() else gr.skip()


def _opened(chat: Chat, request: gr.Request) -> list[Any]:
    visitor = visitor_of(request)
    results = list_results(visitor.owner)
    names = [*(result.name for result in results), *(result.source for result in results), SUGGESTED_MODEL]
    choices = [*((name, name) for name in dict.fromkeys(names) if name), ("No model", "")]
    if chat.paired or chat.turns:
        return [gr.update(choices=choices), gr.update(choices=choices), gr.skip()]
    pair = _pair(next(iter(results), None))
    return [*(gr.update(choices=choices, value=name) for name in pair), transcript_of(chat, visitor)]


def _backend_choices() -> list[Any]:
    choices = ["auto", *(backend.name for backend in list_backends() if backend.available)]
    return [gr.update(choices=choices), gr.update(choices=choices)]
