import base64
import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from quantui.core.errors import QuantUIError
from quantui.core.picture_parts import pictures_in, with_local_pictures, with_pictures
from quantui.core.pictures import MAX_BYTES, MAX_PICTURES, Picture


def flag():
    image = Image.new("RGB", (48, 32), "white")
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), "red")
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(flag().rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)


def transparent():
    image = Image.new("RGBA", (48, 32), (0, 0, 0, 0))
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), "red")
    return image


SAVED = {
    "png": lambda: saved(flag()),
    "bmp": lambda: saved(flag(), "BMP"),
    "webp": lambda: saved(flag(), "WEBP", lossless=True),
    "jpeg turned": turned,
    "jpeg cmyk": lambda: saved(flag().convert("CMYK"), "JPEG", quality=98),
    "jpeg cmyk, profile damaged": lambda: saved(flag().convert("CMYK"), "JPEG", quality=98, icc_profile=b"x" * 200),
    "jpeg of two views": lambda: saved(flag(), "MPO", save_all=True, append_images=[flag()], subsampling=0),
    "png transparent": lambda: saved(transparent()),
    "png palette": lambda: saved(transparent().quantize(2)),
    "gif animated": lambda: saved(flag(), "GIF", save_all=True, append_images=[Image.new("RGB", (48, 32))]),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_file_comes_out_as_people_see_it(case):
    picture = pickle.loads(pickle.dumps(Picture.from_bytes(SAVED[case]())))
    assert picture.media_type == f"image/{case.split()[0]}"
    assert np.abs(np.asarray(picture.image(), int) - np.asarray(flag())).max() <= 3
    assert Picture.from_data_url(picture.data_url) == picture


def test_sixteen_bits_are_scaled():
    image = Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16))
    assert np.asarray(Picture.from_bytes(saved(image)).image())[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_file_cut_short_is_refused(kind):
    data = saved(Image.effect_noise((96, 96), 60).convert("RGB"), kind)
    with pytest.raises(QuantUIError, match="damaged"):
        Picture.from_bytes(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = saved(flag())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(QuantUIError, match="limit is 64 million"):
        Picture.from_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ("https://example.invalid/a.png", "never fetched"),
        ("file:///a.png", "never fetched"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64,é*", "not valid base64"),
        (b"<svg/>", "not a PNG"),
        pytest.param(saved(flag(), "TIFF"), "not a PNG", id="tiff"),
        pytest.param(bytes(MAX_BYTES + 1), "over the limit", id="large"),
    ],
)
@pytest.mark.parametrize("convert", [with_pictures, with_local_pictures])
def test_bad_pictures_are_refused(convert, given, fault):
    with pytest.raises(QuantUIError, match=fault):
        convert([{"role": "user", "content": [{"type": "image", "image": given}]}])


def test_only_local_messages_may_name_a_file(tmp_path):
    (path := tmp_path / "flag.png").write_bytes(data := saved(flag()))
    url = "data:image/png;base64," + base64.encodebytes(data).decode()
    parts = [{"type": "image", "image": given} for given in (data, flag(), path, str(path))]
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, *parts]}]
    assert [each.image().tobytes() for each in pictures_in(with_local_pictures(messages))] == [flag().tobytes()] * 5
    with pytest.raises(QuantUIError, match="Picture 4 is not a data URL"):
        with_pictures(messages)


def test_pictures_are_counted_before_any_is_read():
    with pytest.raises(QuantUIError, match=f"takes {MAX_PICTURES}"):
        with_pictures([{"role": "user", "content": [{"type": "image", "image": b""}] * (MAX_PICTURES + 1)}])
