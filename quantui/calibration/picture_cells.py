"""The pictures that rows hold or name. None is read until a model is to see it."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from quantui.calibration.columns import Row, Rows, fold, is_objects
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.paths import home
from quantui.core.picture_parts import inline_picture
from quantui.core.pictures import SUFFIXES, Picture, is_url

_COLUMN = re.compile(r"(\w+[ _-])?(image|img|picture|photo)s?([ _-]?(\d+|(path|file|name|url|byte)s?))*|file_?name")
_OTHER_SUFFIXES = (".tif", ".tiff", ".heic", ".heif", ".avif", ".svg")
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|UklGR|R0lGOD)[\w+/\s]{20}")
_UPLOADS = ("uploads", "visitor-uploads", "jobs")
"""The folders in QuantUI's home that hold what browsers sent."""


@dataclass(frozen=True)
class HeldPicture:
    """Readers of text take it for no kind of text, and leave it be."""

    value: Any = field(repr=False)
    column: str
    where: str
    folders: tuple[Path, ...]

    def read(self) -> Picture:
        name, value = f"The picture in {self.where.removesuffix(',')}", self.value
        if isinstance(value, Mapping):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if not isinstance(value, str) or value.startswith("data:"):
            return inline_picture(value, name)
        if _BASE64.match(value):
            return Picture.from_base64(value, name)
        if is_url(value):
            raise QuantUIError(f"{name} is a link, and links are never fetched. Save the pictures, and give paths.")
        return Picture.from_file(self._file(value, name))

    def _file(self, named: str, name: str) -> Path:
        if not self.folders:
            raise QuantUIError(
                f"{name} is a path, and an upload or a Hub dataset may not name this machine's files. "
                "Put the pictures in the rows, as data URLs or as bytes."
            )
        for folder in self.folders:
            for spelling in (named.strip(), named.strip().replace("\\", "/")):
                file = Path(os.path.normpath(folder / spelling))
                if file.is_relative_to(folder) and os.path.isfile(file):  # noqa: PTH113 - it never raises.
                    return file
        mend = remedy(command="add ,pictures=FOLDER after the source", page="add ,pictures=FOLDER after the path")
        raise QuantUIError(f"{name}, {named!r:.200}, is no file in {self.folders[0]}. If it lies elsewhere, {mend}.")


def picture_folders(file: Path, source: Path, given: Path | None) -> tuple[Path, ...]:
    """Those that the rows of a file may name pictures in. `source` is the file itself, or the folder that it is of."""
    if any(file.resolve().is_relative_to((home() / name).resolve()) for name in _UPLOADS):
        return ()
    folders = [given] if given else [file.parent, file.parent / "images", *[source] * (source != file)]
    return tuple(Path(os.path.abspath(folder)) for folder in folders)  # noqa: PTH100 - links stay as they are named.


def with_held_pictures(rows: Rows, column: str | None, folders: tuple[Path, ...]) -> Rows:
    """Each cell of pictures becomes a tuple of them. The `column` that was asked for is text, whatever its name."""
    asked = {fold(name) for name in (column or "").split("+")}
    for where, row in rows:
        held = {
            key: tuple(HeldPicture(each, key, where, folders) for each in pictures)
            for key, value in row.items()
            if _COLUMN.fullmatch(fold(key)) and fold(key) not in asked and (pictures := _pictures(value))
        }
        yield where, _with_turns(row) | held if held else row


def held_in(value: object) -> tuple[HeldPicture, ...]:
    return value if isinstance(value, tuple) and all(isinstance(each, HeldPicture) for each in value) else ()


def _pictures(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):  # A table keeps a list in one cell, perhaps as Python's.
        with suppress(ValueError, RecursionError):
            value = json.loads(value if '"' in value else value.replace("'", '"'))
    values = [each for each in value if each is not None] if isinstance(value, list) else [value]
    return values if all(map(_is_picture, values)) else []


def _is_picture(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_is_picture(value.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(value, str):
        is_named = value.strip().lower().endswith((*SUFFIXES, *_OTHER_SUFFIXES))
        return is_named or value.startswith("data:image") or is_url(value) or bool(_BASE64.match(value))
    return isinstance(value, bytes | Image.Image)


def _with_turns(row: Row) -> Row:
    """The Cauldron and the datasets made from it keep a picture's questions and answers under `texts`."""
    if not (is_objects(texts := row.get("texts")) and all({"user", "assistant"} <= each.keys() for each in texts)):
        return row
    turns = [{"human": each["user"], "assistant": each["assistant"]} for each in texts]
    return {key: value for key, value in row.items() if key != "texts"} | {"conversation": turns}
