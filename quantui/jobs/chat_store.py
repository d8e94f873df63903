"""Saved conversations and batches: a file each in the home folder, or in memory alone for a public app."""

import glob
import json
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from quantui.core import paths
from quantui.core.atomic_files import atomic_write
from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.jobs.caller import Caller
from quantui.jobs.chat_format import FORMAT_VERSION, ChatContent, decode, encode
from quantui.jobs.chat_pictures import picture_folder, read_pictures, write_pictures
from quantui.jobs.chat_summary import TITLE_CHARACTERS, ChatSummary, summary_of
from quantui.jobs.conversation import Answer, ChatRun
from quantui.jobs.owners import LOCAL_OWNER

_Stamp = tuple[int, int, int]


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


@dataclass(kw_only=True)
class SavedChat(ChatContent):
    """A conversation or a batch. Every window that has it open holds this one object."""

    public: bool
    id: str = field(default_factory=_new_id)
    pictures: dict[str, Picture] = field(default_factory=dict)
    """By digest."""
    run: ChatRun | None = None
    problem: str = ""
    """Why it is not saved, or why a batch could not begin."""
    deleted: bool = False
    stamp: _Stamp | None = None
    """Of its file, when this app last read or wrote that."""

    @property
    def busy(self) -> bool:
        return self.run is not None

    @property
    def fullest(self) -> Answer | None:
        """Of each side's latest reply, the one that leaves the least of its context."""
        latest = {
            side: answer
            for turn in self.turns
            for side, answer in turn.answers.items()
            if answer.used and answer.context
        }
        talking = (answer for side, answer in latest.items() if side in self.exchange[0].answers)
        return max(talking, key=lambda answer: answer.used / answer.context, default=None)

    def stop(self) -> None:
        if run := self.run:
            run.stop.set()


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
                chat.pictures = read_pictures(file)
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
                    chat.pictures = read_pictures(self._file(chat))

    def entries(self, caller: Caller) -> list[ChatSummary]:
        """The latest first."""
        with self._lock:
            keys = [(file, _stamp(file)) for file in self._files(caller).values()]
            self._listed = {key: self._listed.get(key) or self._read_entry(*key) for key in keys}
            entries = {entry.id: entry for entry in self._listed.values()}
            for chat in self._held(caller.owner):
                if chat.turns and (chat.busy or chat.id in self._unsaved):
                    entries[chat.id] = summary_of(chat.id, chat, chat.busy)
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

    def rename(self, chat_id: str, title: str, caller: Caller) -> None:
        """With no title, it goes by its first message again."""
        with self._lock:
            if (chat := self.find(chat_id, caller)) is None:
                raise QuantUIError("That has been deleted. Choose another from the list.")
            chat.title = " ".join(title.split())[:TITLE_CHARACTERS]
            self.save(chat)

    def picture_bytes(self, owner: str) -> int:
        """Of the chats that are in memory, as all a public app's are."""
        with self._lock:
            return sum(len(picture.data) for chat in self._held(owner) for picture in chat.pictures.values())

    def delete(self, chat_id: str, caller: Caller) -> None:
        with self._lock:
            file = self._files(caller).get(chat_id)
            if not caller.limits:  # One whose file could not be written may have had its pictures written.
                file = next((self._file(chat) for chat in self._held(caller.owner) if chat.id == chat_id), file)
            try:
                if file and any(entry.id == chat_id for entry in self.entries(caller)):
                    if picture_folder(file).exists():
                        shutil.rmtree(picture_folder(file))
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
        chat.deleted, chat.pictures = True, {}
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
        write_pictures(self._file(chat), chat.pictures)
        with atomic_write(self._file(chat)) as draft:
            Path(draft.name).chmod(0o600)
            draft.write(encode(chat))
        chat.stamp = _stamp(self._file(chat))
        if chat.turns:  # Or the list would parse a running batch after each save.
            self._listed[self._file(chat), chat.stamp] = summary_of(chat.id, chat)

    def _read(self, file: Path) -> ChatContent:
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise QuantUIError(f"{file} was saved by a later QuantUI. Upgrade to open it.")
            return decode(stored)
        except OSError as error:
            raise QuantUIError(f"{file} cannot be read ({error.strerror}). Check its permissions.") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise QuantUIError(f"{file} is damaged. Restore it from a backup, or delete it.") from error

    def _read_entry(self, file: Path, stamp: _Stamp | None) -> ChatSummary:
        try:
            return summary_of(file.stem, self._read(file))
        except QuantUIError as error:
            return ChatSummary(file.stem, LOCAL_OWNER, file.name, stamp[0] / 1e9 if stamp else 0, problem=str(error))


def _stamp(file: Path) -> _Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


CONVERSATIONS, BATCHES = ChatStore("conversations"), ChatStore("batches")
