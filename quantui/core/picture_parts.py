"""The content parts of messages that hold pictures, brought to one shape: {"type": "image", "image": Picture}."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from PIL import Image

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture, check_count

Read = Callable[[Any, str], Picture]
"""Takes what a part holds, and its name in errors."""
_TYPES = ("image", "image_url", "input_image")
_KEYS = ("image", "image_url", "url", "path", "base64")


def inline_picture(given: object, name: str) -> Picture:
    """Reads no file, so it is safe for what a client sent."""
    if isinstance(given, Picture):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        return Picture.from_bytes(bytes(given), name)
    if isinstance(given, Image.Image):
        return Picture.from_image(given, name)
    return Picture.from_data_url(given, name)


def local_picture(given: object, name: str) -> Picture:
    """Also a path, so only for what this machine's own user gave."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not given.lstrip().lower().startswith("data:")):
        return Picture.from_file(os.fspath(given))
    if given is None or isinstance(given, Mapping | list | int):
        raise QuantUIError(f"{name} cannot be {given!r:.80}. Give a path, bytes, a PIL image or a data URL.")
    return inline_picture(given, name)


def is_picture_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def held_by(part: Mapping[str, Any]) -> Any:
    """Under OpenAI's key, or one of transformers'."""
    key = next((key for key in _KEYS if part.get(key) is not None), "image")
    held = part.get(key)
    if key == "base64" and isinstance(held, str) and not held.startswith("data:"):
        return f"data:;base64,{held}"
    return held["url"] if isinstance(held, Mapping) and "url" in held else held


def with_pictures(messages: Any, read: Read = inline_picture) -> Any:
    """A copy whose pictures are read. Anything that is not shaped like messages is left for their own check."""
    if not (count := sum(1 for _ in _picture_parts(messages))):
        return messages
    check_count(count)
    names = iter(["The picture"] if count == 1 else (f"Picture {number + 1}" for number in range(count)))

    def converted(part: Any) -> Any:
        return {"type": "image", "image": read(held_by(part), next(names))} if is_picture_part(part) else part

    return [
        {**message, "content": [converted(part) for part in parts]} if (parts := _parts(message)) else message
        for message in messages
    ]


def with_local_pictures(messages: Any) -> Any:
    return with_pictures(messages, local_picture)


def pictures_in(messages: Any) -> list[Picture]:
    """Of what `with_pictures` gave, in order."""
    return [part["image"] for part in _picture_parts(messages)]


def _picture_parts(messages: Any) -> Iterator[Any]:
    for message in messages if isinstance(messages, list | tuple) else ():
        yield from filter(is_picture_part, _parts(message))


def _parts(message: object) -> list[Any] | tuple[Any, ...]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()
