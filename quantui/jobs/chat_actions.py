"""What a person asks of a conversation or a batch. The work goes on without the page, and is saved as it grows."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.jobs.caller import Caller
from quantui.jobs.chat import ChatOptions, ChatService
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS, ChatStore, SavedChat
from quantui.jobs.conversation import ChatRun
from quantui.jobs.prompts import read_prompts_in_child

PUBLIC_CHATS = 50
"""The conversations, and the batches, that a public app holds for one visitor."""
_SAVE_SECONDS = 1.0
_SAVING_SHARE = 0.02  # Of the time: a long batch is saved less often, so as not to slow the models.
_starting = threading.Lock()


def send(service: ChatService, chat: SavedChat, prompt: str, options: ChatOptions) -> None:
    with _idle(chat):
        if not chat.turns:
            _require_room(CONVERSATIONS, options.caller)
        chat.run = run = service.ask(chat.turns, prompt, options)
        chat.turns, chat.sampling, chat.changed = chat.turns + run.turns, options.sampling, time.time()
    _in_background(chat, lambda: _save_until_done(CONVERSATIONS, chat, run))


def regenerate(service: ChatService, chat: SavedChat, options: ChatOptions) -> None:
    """The old replies stay until whole new ones can take their place."""

    def settle() -> None:
        if run.turns[0].supersedes(last):
            chat.turns = earlier + run.turns

    with _idle(chat):
        if not chat.turns:
            raise QuantUIError("There is no message to answer again. Send one.")
        *earlier, last = chat.turns
        chat.run = run = service.ask(earlier, last.prompt, options)
        last.retry, chat.sampling, chat.changed = run.turns[0], options.sampling, time.time()
        if not any(answer.text for answer in last.answers.values()):
            settle()
    _in_background(chat, lambda: _save_until_done(CONVERSATIONS, chat, run, settle))


def compare(service: ChatService, chat: SavedChat, caller: Caller) -> None:
    """Find the disagreement of each turn that lacks it, unless the conversation is busy."""
    with _starting:
        if chat.busy or not any(turn.uncompared for turn in chat.turns):
            return
        chat.run = run = service.compare(chat.turns, caller)
    _in_background(chat, lambda: _save_until_done(CONVERSATIONS, chat, run))


def start_batch(service: ChatService, path: Path, column: str, options: ChatOptions) -> SavedChat:
    """If the file is refused, or is stopped while it is read, the batch ends with no turns and with its `problem`."""

    def work() -> None:
        try:
            prompts = read_prompts_in_child(path, column, options.caller.limits, stop)
            batch.run = run = service.ask_each(prompts.conversations, options, stop)
        except QuantUIError as error:
            batch.problem = str(error)
            return
        batch.prompts, batch.sampling, batch.changed = prompts, options.sampling, time.time()
        batch.turns = run.turns
        _save_until_done(BATCHES, batch, run)

    _require_room(BATCHES, options.caller)
    batch, stop = BATCHES.new(options.caller), threading.Event()
    batch.run = ChatRun([], stop)
    _in_background(batch, work)
    return batch


@contextmanager
def _idle(chat: SavedChat) -> Iterator[None]:
    with _starting:
        if chat.busy:
            raise QuantUIError("This conversation is still being answered. Wait for it, or press Stop.")
        yield


def _require_room(store: ChatStore, caller: Caller) -> None:
    if caller.limits and len(store.entries(caller)) >= PUBLIC_CHATS:
        raise QuantUIError(f"This public app keeps {PUBLIC_CHATS} of these for you. Delete one from the list first.")


def _in_background(chat: SavedChat, work: Callable[[], None]) -> None:
    def run() -> None:
        try:
            work()
        finally:
            chat.run = None

    threading.Thread(target=run, daemon=True).start()


def _save_until_done(
    store: ChatStore, chat: SavedChat, run: ChatRun, settle: Callable[[], None] = lambda: None
) -> None:
    saved, pause = None, 0.0
    while not run.finished.wait(pause):
        began = time.monotonic()
        progress = [(len(answer.text), answer.done) for turn in run.turns for answer in turn.answers.values()]
        if progress != saved:
            store.save(chat)
        saved, pause = progress, max(_SAVE_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)
    settle()
    store.save(chat)
