"""A conversation's pictures. Its turns name them by digest, and each is a file in a folder beside its own."""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantui.core.atomic_files import atomic_write
from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.jobs.conversation import Messages

_THUMBNAIL_PIXELS = 360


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
        with suppress(QuantUIError):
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
    image, file = picture.image(), io.BytesIO()
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(file, "JPEG", quality=85)
    return Picture(file.getvalue(), "image/jpeg")
