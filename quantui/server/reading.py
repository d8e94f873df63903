"""A request's body, within limits that leave room for pictures and keep text from holding up other clients."""

import asyncio
import codecs
import re
from collections.abc import Callable

from pydantic_core import from_json
from starlette.requests import Request

from quantui.server.bodies import Json
from quantui.server.errors import ApiError

MAX_TEXT_BYTES = 4_000_000
"""Nothing else runs while JSON is parsed. That is slow for many small values, and fast for one long string."""
MAX_BODY_BYTES = 64_000_000
_BODY_SECONDS = 60
_PICTURE = re.compile(rb';base64,|"data"\s{0,9}:\s{0,9}"')
"""What comes before the base64 of a data URL, or of Anthropic's `source`."""
_MOST_SOUGHT = 1000


async def read_body(request: Request, most: int, make_room: Callable[[], object]) -> bytearray:
    """`make_room` is called for each `MAX_TEXT_BYTES` after the first, and may refuse."""
    if int(request.headers.get("content-length", 0)) > most:
        raise _too_large(most)
    content, room = bytearray(), MAX_TEXT_BYTES
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > most:
                    raise _too_large(most)
                while len(content) > room:
                    make_room()
                    room += MAX_TEXT_BYTES
    except TimeoutError as error:
        raise ApiError(408, f"The body took over {_BODY_SECONDS} s to arrive. Send the request again.") from error
    return content


def parse_body(content: bytearray) -> Json:
    if _has_too_much_text(content):
        raise ApiError(413, f"The body is over {MAX_TEXT_BYTES:,} bytes, pictures aside. Send a shorter prompt.")
    try:
        sent = from_json(content[len(codecs.BOM_UTF8) :] if content.startswith(codecs.BOM_UTF8) else content)
    except ValueError as error:
        raise ApiError(400, f"The body is not a JSON object ({error}). Send one, in UTF-8.") from error
    if not isinstance(sent, dict):
        raise ApiError(400, "The body is not a JSON object. Send one, in UTF-8.")
    return sent


def _has_too_much_text(content: bytearray) -> bool:
    at, allowed = 0, MAX_TEXT_BYTES
    for _ in range(_MOST_SOUGHT):
        if len(content) <= allowed or not (found := _PICTURE.search(content, at, allowed)):
            break
        at = max(found.end(), content.find(b'"', found.end()))
        allowed += (at - found.end()) * (content.find(b" ", found.end(), at) < 0)  # Words are no picture.
    return len(content) > allowed


def _too_large(most: int) -> ApiError:
    remedy = "Send a shorter prompt." if most == MAX_TEXT_BYTES else "Send fewer pictures, or scale them down."
    return ApiError(413, f"The body is over {most:,} bytes. {remedy}")
