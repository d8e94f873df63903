"""Pictures in messages: checked on arrival, and decoded as people see them."""

import base64
import binascii
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from quantui.core.errors import QuantUIError
from quantui.core.units import format_size

MAX_BYTES = 20_000_000
MAX_PIXELS = 64_000_000
MAX_PICTURES = 32
"""In one request."""
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_KINDS = "PNG, JPEG, WebP, GIF or BMP"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"\s*(?:[a-z][a-z0-9+.-]+://|file:|blob:)", re.IGNORECASE)


@dataclass(frozen=True)
class Picture:
    """A file's bytes, known to decode. Make one with a `from_` method, where `name` is what an error calls it."""

    data: bytes = field(repr=False)
    media_type: str

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The picture") -> Self:
        _check_bytes(len(data), name)
        with _opened(data, name) as image:
            _check_pixels(image, name)
            image.draft(None, (1, 1))  # A JPEG is still read to its end, in a fraction of the time.
            image.load()
            # A camera's JPEG with a second view in it opens as MPO.
            return cls(bytes(data), "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower())

    @classmethod
    def from_data_url(cls, url: object, name: str = "The picture") -> Self:
        if not isinstance(url, str) or not (header := _DATA_URL.match(url)):
            fault = "is a link, and links are never fetched" if is_url(url) else "is not a data URL in base64"
            raise QuantUIError(f"{name} {fault}. Send the picture itself, as data:image/png;base64,...")
        return cls.from_base64(url[header.end() :], name)

    @classmethod
    def from_base64(cls, text: object, name: str = "The picture") -> Self:
        """In either alphabet, with or without line breaks and padding."""
        if not isinstance(text, str):
            raise QuantUIError(f"{name} is not a string. Send its bytes in base64.")
        if len(text) > 2 * MAX_BYTES:
            _check_bytes(len(text) * 3 // 4, name)
        text = "".join(unquote(text).split()).rstrip("=")
        try:
            data = base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
        except (binascii.Error, ValueError):
            raise QuantUIError(f"{name} is not valid base64. Encode the file's bytes again.") from None
        return cls.from_bytes(data, name)

    @classmethod
    def from_file(cls, path: str | Path, name: str | None = None) -> Self:
        """Only for a path that this machine's own user gave."""
        name = name or f"The picture {path}"
        if is_url(path):
            raise QuantUIError(f"{name} is a link, and links are never fetched. Save the picture, and give its path.")
        try:
            file = Path(path).expanduser()
            if not file.is_file():
                raise QuantUIError(f"{name:.300} is not a file. Check its path.")
            _check_bytes(file.stat().st_size, name)
            data = file.read_bytes()
        except (OSError, RuntimeError) as error:
            reason = getattr(error, "strerror", error)
            raise QuantUIError(f"{name:.300} cannot be read: {reason}. Check its path.") from None
        return cls.from_bytes(data, name)

    @classmethod
    def from_image(cls, image: Image.Image, name: str = "The picture") -> Self:
        _check_pixels(image, name)
        file = io.BytesIO()
        with _reading(name):
            _as_seen(image).save(file, "PNG", compress_level=1)
        return cls(file.getvalue(), "image/png")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def image(self) -> Image.Image:
        """In RGB, upright, on white where it is transparent. Of an animation, the first frame."""
        with _opened(self.data, "The picture") as image:
            return _as_seen(image)


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.match(text))


def check_count(pictures: int) -> None:
    if pictures > MAX_PICTURES:
        raise QuantUIError(
            f"There are {pictures:,} pictures, and one conversation takes {MAX_PICTURES}. Leave some out."
        )


def _check_bytes(size: int, name: str) -> None:
    if not size:
        raise QuantUIError(f"{name} is empty. Give a {_KINDS} file.")
    if size > MAX_BYTES:
        raise QuantUIError(
            f"{name} has {format_size(size)}, over the limit of {format_size(MAX_BYTES)}. "
            "Scale it down, or save it as a JPEG."
        )


def _check_pixels(image: Image.Image, name: str) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise _too_many_pixels(f"{name} has {image.width:,} × {image.height:,} pixels")


def _too_many_pixels(fault: str) -> QuantUIError:
    return QuantUIError(f"{fault}, and the limit is {MAX_PIXELS // 10**6} million. Scale it down.")


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    """With only its header read."""
    with _reading(name), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        yield image


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except QuantUIError:
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels(f"{name} has too many pixels") from None
    except UnidentifiedImageError:
        raise QuantUIError(f"{name} is not a {_KINDS} file, or its start is damaged. Save it as one.") from None
    except Exception as error:  # Pillow's decoders raise half a dozen kinds.
        raise QuantUIError(f"{name} is damaged or cut short ({error}). Save it again.") from None


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Of 16 bits, which `convert` would clip to white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a profile that is damaged, or is for other colours.
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
