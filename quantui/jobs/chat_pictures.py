"""A conversation's pictures. Its turns name them by digest, and each is a file in a folder beside its own."""

import io
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from PIL import Image

from quantui.core.atomic_files import atomic_write
from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.jobs.chat_history import Messages

DECODING = threading.RLock()
"""Held while the app decodes a picture, which may take 256 MB however small its file."""
_ROUGH_SIZE, _THUMBNAIL_SIZE = (1080, 1080), (360, 360)
_thumbnails = WeakKeyDictionary[Picture, Picture]()


def picture_folder(file: Path) -> Path:
    return file.with_suffix(".pictures")


def write_pictures(file: Path, pictures: Mapping[str, Picture]) -> None:
    for digest, picture in pictures.items():
        if not (path := picture_folder(file) / digest).exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with atomic_write(path) as draft:
                draft.write(picture.data)


def read_pictures(file: Path) -> dict[str, Picture]:
    """A damaged one is left out, so that the conversation still opens."""
    pictures = {}
    for path in picture_folder(file).glob("*"):
        with DECODING, suppress(QuantUIError):
            pictures[path.name] = Picture.from_file(path)
    return pictures


def resolved(messages: Messages, pictures: Mapping[str, Picture]) -> Messages:
    """With each picture in the place of its digest."""

    def whole(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") != "image":
            return part
        if (picture := pictures.get(str(part.get("image")))) is None:
            raise QuantUIError("A picture's file is gone or damaged. Edit its message, and leave the picture out.")
        return part | {"image": picture}

    return [
        message | {"content": [*map(whole, parts)]} if isinstance(parts := message.get("content"), list) else message
        for message in messages
    ]


def by_digest(pictures: Iterable[Picture]) -> dict[str, Picture]:
    return {picture.digest: picture for picture in pictures}


def thumbnail(picture: Picture) -> Picture:
    """Made once, and kept for as long as the picture is."""
    with DECODING:
        if picture not in _thumbnails:
            with Image.open(io.BytesIO(picture.data)) as image:
                # Roughly at first, since smoothing it or setting it upright would copy all of it.
                image.draft(None, _ROUGH_SIZE)
                image.thumbnail(_ROUGH_SIZE, Image.Resampling.NEAREST, reducing_gap=None)
                small, file = Picture.from_image(image).image(), io.BytesIO()
            small.thumbnail(_THUMBNAIL_SIZE)
            small.save(file, "JPEG", quality=85)
            _thumbnails[picture] = Picture(file.getvalue(), "image/jpeg")
        return _thumbnails[picture]
