"""Text files, in the encodings and with the line ends that editors and spreadsheets save."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import chardet

from quantui.calibration.notes import Notes
from quantui.core.errors import QuantUIError
from quantui.core.paths import bundled, typed_path

CHUNK_CHARACTERS = 65_536
MAX_ROW_CHARACTERS = 100_000_000
CODE_FENCE = re.compile(r"```\w*[ \t]*(?:\n|\Z)")
"""What stands round data that was copied from a chat or a README."""

_SAMPLE_BYTES = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")  # As which undecodable bytes arrive.
_LOOSE_ACCENT = re.compile(r"[^\W\d_][\u0300-\u036f\u3099\u309a]+")
_SAVE_AS_UTF_8 = "Save the file in UTF-8 (in Excel, CSV UTF-8)."


def read_text(path: str | Path) -> str:
    return "".join(read_chunks(typed_path(path), Notes()))


def held_out_text() -> str:
    """The built-in text for scoring, which calibration never uses."""
    return read_text(bundled("assets") / "held_out.txt")


def read_chunks(path: Path, notes: Notes) -> Iterator[str]:
    return map(_normalized, raw_chunks(path, notes))


def raw_chunks(path: Path, notes: Notes) -> Iterator[str]:
    """For rows, whose cells stay as the file has them."""
    line, blank = 1, True
    with _open(path, notes) as file:
        while chunk := file.read(CHUNK_CHARACTERS):
            _require_text(chunk, file, path, line)
            line += chunk.count("\n")
            blank = blank and chunk.isspace()
            yield chunk
    if blank:
        raise QuantUIError(f"{path} is empty. Choose a file that holds some text.")


def read_lines(path: Path, notes: Notes) -> Iterator[str]:
    """The lines of a file of rows. A code fence round them gives blank ones."""
    with _open(path, notes) as file:
        lines = iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")
        fenced, held = False, ""
        for number, line in enumerate(lines, start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            _require_text(line, file, path, number)
            if number == 1 and CODE_FENCE.fullmatch(line):
                fenced, line = True, "\n"
            elif fenced and (CODE_FENCE.fullmatch(line) or (held and line.isspace())):
                held += line  # It closes the fence only if nothing follows.
                continue
            yield from held.splitlines(keepends=True)
            held = ""
            yield line.removeprefix("\ufeff") or "\n"  # Files that were joined keep their marks.


def too_long(path: Path, line: int) -> QuantUIError:
    return QuantUIError(
        f"{path}, line {line}, starts a row of over {MAX_ROW_CHARACTERS:,} characters. "
        "Save the rows as JSONL, one on each line."
    )


def clean_text(text: str, where: str) -> str:
    """A cell's text, as a file's would be."""
    if fault := _SURROGATE.search(text):
        raise QuantUIError(f"{where} holds {fault.group()!a}, which is not a character of text. Remove it.")
    return _normalized(text.replace("\r\n", "\n"))


def _normalized(text: str) -> str:
    """Undoes only what saving and pasting do: an accent apart from its letter, and a line of no-break spaces."""
    text = _LOOSE_ACCENT.sub(lambda letter: unicodedata.normalize("NFC", letter[0]), text.replace("\0", ""))
    if "\xa0" not in text:
        return text
    lines = text.split("\n")
    return "\n".join(line if " " in line or line.count("\xa0") < 2 else line.replace("\xa0", " ") for line in lines)


@contextmanager
def _open(path: Path, notes: Notes) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        found = chardet.detect(
            sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SAMPLE_BYTES, should_rename_legacy=False
        )["encoding"]
        if found is None and b"\0" in sample:  # chardet also takes a log with colour codes for binary.
            raise QuantUIError(f"{path} is not a text file. Export it as text or CSV.")
        encoding = "utf-8" if found in (None, "ascii") else found  # Accents may follow the sample.
        if not encoding.lower().startswith("utf"):
            notes.remark(f"{path} is not UTF-8, and was read as {encoding}. If letters look wrong, save it in UTF-8.")
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            yield file
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise QuantUIError(f"Cannot read {path}: {cause}. Give a readable text file.") from error


def _require_text(text: str, file: TextIO, path: Path, first_line: int) -> None:
    if fault := _SURROGATE.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        raise QuantUIError(
            f"{path}, line {line}, is not in the encoding of the lines before it ({file.encoding}). {_SAVE_AS_UTF_8}"
        )
