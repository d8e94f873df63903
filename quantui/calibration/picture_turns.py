"""Puts a row's pictures in its conversation: at their parts, at `<image>`, or else before the user's first words."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantui.calibration.conversations import PARTS, Conversation
from quantui.calibration.notes import Notes
from quantui.calibration.picture_cells import HeldPicture
from quantui.calibration.text import read_chunks
from quantui.core.picture_parts import held_by

_MARKER = re.compile(r"(\n?<image(?:[ _]?\d+)?>\n?)")
_DESCRIBE = "Describe this picture."


def illustrated(
    document: str | Conversation | None, pictures: Sequence[HeldPicture], where: str, folders: tuple[Path, ...]
) -> str | Conversation | None:
    """A text is taken for the pictures' caption."""
    if not isinstance(document, Conversation):
        return captioned(pictures, document or "") if pictures else document
    waiting = deque(pictures)

    def parts_of(message: dict[str, Any]) -> Iterator[str | HeldPicture]:
        for part in message.get(PARTS) or [message["content"]]:
            if isinstance(part, str):
                for number, piece in enumerate(_MARKER.split(part)):
                    yield waiting.popleft() if number % 2 and waiting and PARTS not in message else piece
            elif (value := held_by(part)) is not None:
                yield HeldPicture(value, "messages.content.image", where, folders)
            elif waiting:
                yield waiting.popleft()

    shown = [list(parts_of(message)) for message in document.messages]
    shown[next((at for at, turn in enumerate(document.messages) if turn["role"] == "user"), 0)][:0] = waiting
    messages = [{key: value for key, value in message.items() if key != PARTS} for message in document.messages]
    has_pictures = any(isinstance(part, HeldPicture) for parts in shown for part in parts)
    return replace(document, messages=messages, parts=shown if has_pictures else ())


def asked_of(pictures: Sequence[HeldPicture], question: str) -> Conversation:
    return Conversation([{"role": "user", "content": question}], None, [[*pictures, question]], question)


def captioned(pictures: Sequence[HeldPicture], caption: str) -> Conversation:
    turns = [("user", _DESCRIBE), *[("assistant", caption.strip())] * bool(caption.strip())]
    parts: list[list[str | HeldPicture]] = [[*pictures, _DESCRIBE], [caption.strip()]]
    return Conversation([{"role": role, "content": text} for role, text in turns], None, parts[: len(turns)], caption)


def picture_file(path: Path, notes: Notes) -> Conversation:
    """With the text file of the same name, if there is one."""
    beside = path.with_suffix(".txt")
    caption = "".join(read_chunks(beside, notes)) if beside.is_file() and beside.read_bytes().strip() else ""
    return captioned([HeldPicture(path.name, "pictures", str(path), (path.parent,))], caption)
