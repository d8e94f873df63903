"""Saved conversations and batches: a file each in the home folder, or in memory alone for a public app."""

import glob
import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import Field, TypeAdapter

from quantui.core import paths
from quantui.core.atomic_files import atomic_write
from quantui.core.errors import QuantUIError
from quantui.engine.reply import Sampling
from quantui.jobs.caller import Caller
from quantui.jobs.conversation import ChatRun, Turn
from quantui.jobs.owners import LOCAL_OWNER
from quantui.jobs.prompts import Prompts

FORMAT_VERSION = 2
_TITLE_CHARACTERS = 200

_Stamp = tuple[int, int, int]


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


@dataclass(kw_only=True)
class _Content:
    """What a file holds."""

    owner: str
    turns: Annotated[list[Turn], Field(min_length=1)]
    sampling: Sampling = field(default_factory=Sampling)
    """As last asked for."""
    prompts: Prompts | None = None
    """Of a batch, whose turns answer its conversations in order."""
    changed: Annotated[float, Field(ge=0, lt=2**33)] = 0.0


@dataclass(kw_only=True)
class SavedChat(_Content):
    """A conversation or a batch. Every window that has it open holds this one object."""

    public: bool
    id: str = field(default_factory=_new_id)
    run: ChatRun | None = None
    problem: str = ""
    """Why it is not saved, or why a batch could not begin."""
    deleted: bool = False
    stamp: _Stamp | None = None
    """Of its file, when this app last read or wrote that."""

    @property
    def busy(self) -> bool:
        return self.run is not None

    def stop(self) -> None:
        if run := self.run:
            run.stop.set()


@dataclass(frozen=True)
class ChatSummary:
    """A line of the list."""

    id: str
    owner: str
    title: str
    changed: float
    turns: int = 0
    models: tuple[str, ...] = ()
    system: str = ""
    """The latest system prompt."""
    busy: bool = False
    problem: str = ""
    """Why it cannot be opened."""


_CONTENT = TypeAdapter(_Content)


class ChatStore:
    def __init__(self, name: str) -> None:
        self._name = name
        self._open = WeakValueDictionary[str, SavedChat]()
        self._unsaved: dict[str, SavedChat] = {}
        """A public app's, and those that could not be written."""
        self._listed: dict[tuple[Path, _Stamp | None], ChatSummary] = {}
        self._lock = threading.RLock()

    def new(self, caller: Caller) -> SavedChat:
        """It is listed once it has a turn."""
        chat = SavedChat(owner=caller.owner, turns=[], public=caller.public)
        with self._lock:
            self._open[chat.id] = chat
        return chat

    def find(self, chat_id: str, caller: Caller) -> SavedChat | None:
        """Raises QuantUIError if its file cannot be read."""
        with self._lock:
            chat = self._open.get(chat_id)
            if chat is None and (file := self._files(caller).get(chat_id)):
                stamp, content = _stamp(file), self._read(file)
                chat = self._open[chat_id] = SavedChat(**vars(content), public=False, id=chat_id, stamp=stamp)
            if chat is None or chat.owner != caller.owner:
                return None
            self.refresh(chat)
            return None if chat.deleted else chat

    def refresh(self, chat: SavedChat) -> None:
        """Take in what another app that shares the home folder did to it."""
        with self._lock:
            stamp = _stamp(self._file(chat))
            if chat.stamp in (None, stamp) or chat.busy or chat.id in self._unsaved:
                return
            if stamp is None:
                chat.deleted = True
            else:
                with suppress(QuantUIError):  # What is in memory is whole, and will be saved beside the damaged file.
                    vars(chat).update(vars(self._read(self._file(chat))), stamp=stamp)

    def entries(self, caller: Caller) -> list[ChatSummary]:
        """The latest first."""
        with self._lock:
            keys = [(file, _stamp(file)) for file in self._files(caller).values()]
            self._listed = {key: self._listed.get(key) or self._read_entry(*key) for key in keys}
            entries = {entry.id: entry for entry in self._listed.values()}
            for chat in self._held(caller.owner):
                if chat.turns and (chat.busy or chat.id in self._unsaved):
                    entries[chat.id] = _entry(chat.id, chat, chat.busy)
        own = (entry for entry in entries.values() if entry.owner == caller.owner)
        return sorted(own, key=lambda entry: entry.changed, reverse=True)

    def save(self, chat: SavedChat) -> None:
        """A failure leaves it in memory, with its `problem` set."""
        with self._lock:
            if chat.deleted:
                return
            try:
                if not chat.public:
                    self._write(chat)
                chat.problem = ""
            except OSError as error:
                chat.problem = (
                    f"This could not be saved in {self._folder()} ({error.strerror}), and will be lost when the app "
                    "ends. Export it, or free some disk space and go on."
                )
            self._unsaved.pop(chat.id, None)
            if chat.public or chat.problem:
                self._unsaved[chat.id] = chat

    def delete(self, chat_id: str, caller: Caller) -> None:
        with self._lock:
            file = self._files(caller).get(chat_id)
            try:
                if file and any(entry.id == chat_id for entry in self.entries(caller)):
                    for each in file.parent.glob(f"{glob.escape(file.name)}*"):  # With any draft that a kill left.
                        each.unlink()
            except OSError as error:
                raise QuantUIError(f"{file} could not be deleted ({error.strerror}). Check its permissions.") from error
            for chat in self._held(caller.owner):
                if chat.id == chat_id:
                    self._drop(chat)

    def forget(self, owner: str) -> None:
        """End a public visitor's."""
        with self._lock:
            for chat in self._held(owner):
                self._drop(chat)

    def stop(self, owner: str) -> None:
        with self._lock:
            for chat in self._held(owner):
                chat.stop()

    def _held(self, owner: str) -> Iterator[SavedChat]:
        return (chat for chat in list(self._open.values()) if chat.owner == owner and not chat.deleted)

    def _drop(self, chat: SavedChat) -> None:
        chat.deleted = True
        chat.stop()
        self._unsaved.pop(chat.id, None)

    def _folder(self) -> Path:
        return paths.home() / self._name

    def _file(self, chat: SavedChat) -> Path:
        return self._folder() / f"{chat.id}.json"

    def _files(self, caller: Caller) -> dict[str, Path]:
        """Ids come from the page, so they are matched against these and never joined to a path."""
        return {} if caller.limits else {file.stem: file for file in self._folder().glob("[!.]*.json")}

    def _write(self, chat: SavedChat) -> None:
        self._folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        if _stamp(self._file(chat)) not in (None, chat.stamp):  # Another app wrote it meanwhile, so both are kept.
            self._unsaved.pop(chat.id, None)
            self._open.pop(chat.id, None)
            chat.id = _new_id()
            self._open[chat.id] = chat
        content = _Content(**{name: getattr(chat, name) for name in _Content.__dataclass_fields__})
        with atomic_write(self._file(chat)) as draft:
            Path(draft.name).chmod(0o600)
            draft.write(json.dumps({"version": FORMAT_VERSION, **_CONTENT.dump_python(content)}).encode())
        chat.stamp = _stamp(self._file(chat))
        if chat.turns:  # Or the list would parse a running batch after each save.
            self._listed[self._file(chat), chat.stamp] = _entry(chat.id, content)

    def _read(self, file: Path) -> _Content:
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise QuantUIError(f"{file} was saved by a later QuantUI. Upgrade to open it.")
            return _restored(stored)
        except OSError as error:
            raise QuantUIError(f"{file} cannot be read ({error.strerror}). Check its permissions.") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise QuantUIError(f"{file} is damaged. Restore it from a backup, or delete it.") from error

    def _read_entry(self, file: Path, stamp: _Stamp | None) -> ChatSummary:
        try:
            return _entry(file.stem, self._read(file))
        except QuantUIError as error:
            return ChatSummary(file.stem, LOCAL_OWNER, file.name, stamp[0] / 1e9 if stamp else 0, problem=str(error))


def _stamp(file: Path) -> _Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _restored(stored: object) -> _Content:
    """With the messages that are not saved, and an end to each reply that the app was still writing."""
    try:
        content = _CONTENT.validate_python(stored)
    except QuantUIError as error:  # From a setting that is out of range.
        raise ValueError(error) from error
    if content.prompts and len(content.prompts.conversations) != len(content.turns):
        raise ValueError("The turns are not those of the prompts.")
    for place, turn in enumerate(content.turns):
        for attempt in filter(None, (turn, turn.retry)):
            if not all(
                message.keys() >= {"role", "content"} for message in (attempt.messages[0], attempt.messages[-1])
            ):
                raise ValueError("A message lacks its role or its content.")
            attempt.address([] if content.prompts else content.turns[:place])
            for answer in attempt.answers.values():
                answer.interrupted, answer.done = answer.interrupted or not answer.done, True
                answer.model = replace(answer.model, trust_remote_code=False)  # Colouring would load it unasked.
    return content


def _entry(chat_id: str, content: _Content, busy: bool = False) -> ChatSummary:
    title = content.prompts.file if content.prompts else content.turns[0].prompt.strip()[:_TITLE_CHARACTERS]
    models = tuple(answer.name for answer in content.turns[-1].answers.values())
    return ChatSummary(
        chat_id, content.owner, title, content.changed, len(content.turns), models, content.turns[-1].system, busy
    )


CONVERSATIONS, BATCHES = ChatStore("conversations"), ChatStore("batches")
