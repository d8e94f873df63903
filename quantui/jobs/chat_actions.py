"""What a person asks of a conversation or a batch. The work goes on without the page, and is saved as it grows."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture, check_count
from quantui.core.units import format_size
from quantui.jobs.caller import Caller
from quantui.jobs.chat import ChatOptions, ChatService
from quantui.jobs.chat_pictures import by_digest
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS, ChatStore, SavedChat
from quantui.jobs.chat_versions import forked, switched
from quantui.jobs.conversation import ChatRun, Turn
from quantui.jobs.prompts import read_prompts_in_child

PUBLIC_CHATS = 50
"""The conversations, and the batches, that a public app holds for one visitor."""
PUBLIC_PICTURE_BYTES = 20_000_000
"""Of all one visitor's conversations, which are held in memory."""
_SAVE_SECONDS = 1.0
_SAVING_SHARE = 0.02  # Of the time: a long batch is saved less often, so as not to slow the models.
_starting = threading.Lock()


def send(
    service: ChatService, chat: SavedChat, prompt: str, options: ChatOptions, pictures: Sequence[Picture] = ()
) -> None:
    with _idle(chat):
        if not chat.turns:
            _require_room(CONVERSATIONS, options.caller)
        admit_pictures(chat, pictures, options.caller)
        held = chat.pictures | by_digest(pictures)
        run = service.ask(chat.turns, prompt, replace(options, pictures=held), [each.digest for each in pictures])
        chat.pictures = held
        _follow(chat, run, chat.turns + run.turns, options)


def give_results(
    service: ChatService, chat: SavedChat, turn_id: str, results: Sequence[str], options: ChatOptions
) -> None:
    """`results` are those of the turn's `calls`, in order. If it has had results before, these are a new version."""
    with _idle(chat):
        after = _place(chat, turn_id) + 1
        by_side = chat.turns[after - 1].results_by_side(results)
        run = service.go_on(chat.turns[:after], by_side, replace(options, pictures=chat.pictures))
        turns = forked(chat.turns, after, run.turns[0]) if chat.turns[after:] else chat.turns + run.turns
        _follow(chat, run, turns, options)


def retry(
    service: ChatService,
    chat: SavedChat,
    turn_id: str,
    options: ChatOptions,
    prompt: str | None = None,
    left_out: Collection[str] = (),
) -> None:
    """Answer a turn again, or a new `prompt` in its place, without the pictures `left_out`. The old version stays."""
    with _idle(chat):
        place, options = _place(chat, turn_id), replace(options, pictures=chat.pictures)
        earlier, old = chat.turns[:place], chat.turns[place]
        if old.results:
            run = service.go_on(earlier, old.results, options)
        else:
            kept = [digest for digest in old.pictures if digest not in left_out]
            run = service.ask(earlier, old.prompt if prompt is None else prompt, options, kept)
        _follow(chat, run, forked(chat.turns, place, run.turns[0]), options)


def show_version(chat: SavedChat, turn_id: str, step: int) -> None:
    """The version of the conversation that is `step` after the one shown, from this turn on."""
    with _idle(chat):
        place = _place(chat, turn_id)
        chat.turns = switched(chat.turns, place, chat.turns[place].version + step)
        CONVERSATIONS.save(chat)


def admit_pictures(chat: SavedChat | None, pictures: Sequence[Picture], caller: Caller) -> None:
    """Refuses them unless the conversation, or a new one, has room."""
    if not pictures:
        return
    check_count(len(pictures) + sum(len(turn.pictures) for turn in (chat.turns if chat else ())))
    new = sum(len(picture.data) for picture in pictures)
    if caller.limits and CONVERSATIONS.picture_bytes(caller.owner) + new > PUBLIC_PICTURE_BYTES:
        raise QuantUIError(
            f"This public app holds {format_size(PUBLIC_PICTURE_BYTES)} of pictures for you. "
            "Scale them down, or delete a conversation that has some."
        )


def compare(service: ChatService, chat: SavedChat, caller: Caller) -> None:
    """Find the disagreement of each turn that lacks it, unless the conversation is busy."""
    with _starting:
        if chat.busy or not any(turn.uncompared for turn in chat.turns):
            return
        chat.run = run = service.compare(chat.turns, caller, chat.pictures)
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


def _place(chat: SavedChat, turn_id: str) -> int:
    for place, turn in enumerate(chat.turns):
        if turn.id == turn_id:
            return place
    raise QuantUIError("Another window has changed this conversation. Read it as it is now, then try again.")


def _follow(chat: SavedChat, run: ChatRun, turns: list[Turn], options: ChatOptions) -> None:
    chat.run, chat.turns, chat.sampling, chat.changed = run, turns, options.sampling, time.time()
    _in_background(chat, lambda: _save_until_done(CONVERSATIONS, chat, run))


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


def _save_until_done(store: ChatStore, chat: SavedChat, run: ChatRun) -> None:
    saved, pause = None, 0.0
    while not run.finished.wait(pause):
        began = time.monotonic()
        progress = [(answer.tokens, answer.done) for turn in run.turns for answer in turn.answers.values()]
        if progress != saved:
            store.save(chat)
        saved, pause = progress, max(_SAVE_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)
    store.save(chat)
