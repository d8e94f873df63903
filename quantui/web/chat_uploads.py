"""The pictures that a window has attached to its next message."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.jobs.chat_pictures import DECODING, thumbnail
from quantui.web.uploads import uploaded_file

_OWN_NAME = re.compile(r"picture-[0-9a-f]{32}")
"""As the page's script names an upload, so that no other field's file is ever taken."""


@dataclass(frozen=True)
class Attachment:
    name: str
    picture: Picture
    preview: str
    """A data URL."""


def take_upload(upload: object) -> Attachment:
    """The uploaded file is deleted, so that the picture goes when its conversation does."""
    given = upload if isinstance(upload, Mapping) else {}
    name, parts = str(given.get("name") or "The picture")[:200], re.split(r"[/\\]", str(given.get("path")))
    file = uploaded_file("/".join(parts[-2:])) if _OWN_NAME.fullmatch(parts[-1]) else None
    if file is None:
        raise QuantUIError(f"{name} could not be uploaded. Check its size and the connection, then attach it again.")
    try:
        with DECODING:
            picture = Picture.from_file(file, name)
    finally:
        file.unlink(missing_ok=True)
    return Attachment(name, picture, thumbnail(picture).data_url)
