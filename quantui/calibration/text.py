"""UTF-8 files, read with or without a byte-order mark and with any line ends."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from quantui.errors import QuantUIError
from quantui.paths import bundled, typed_path

CHUNK_CHARACTERS = 65_536
MAX_ROW_CHARACTERS = 100_000_000

# Undecodable bytes arrive as surrogates. NULs decode, but only UTF-16 and binary files have them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_text(path: str | Path) -> str:
    return "".join(read_chunks(typed_path(path)))


def held_out_text() -> str:
    """The built-in text for scoring, which calibration never uses."""
    return read_text(bundled("assets") / "held_out.txt")


def read_chunks(path: Path) -> Iterator[str]:
    line, blank = 1, True
    with _open(path) as file:
        while chunk := file.read(CHUNK_CHARACTERS):
            _require_text(chunk, path, line)
            line += chunk.count("\n")
            blank = blank and chunk.isspace()
            yield chunk
    if blank:
        raise QuantUIError(f"{path} is empty. Choose a file that holds some text.")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line, with its number."""
    with _open(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            _require_text(line, path, number)
            yield number, line.removeprefix("\ufeff") or "\n"  # Files that were joined keep their marks.


def too_long(path: Path, line: int) -> QuantUIError:
    return QuantUIError(
        f"{path}, line {line}, starts a row of over {MAX_ROW_CHARACTERS:,} characters. "
        "Save the rows as JSONL, one on each line."
    )


def clean_text(text: str, where: str) -> str:
    """A cell's text, with the line ends that a file's would have."""
    if fault := _NOT_TEXT.search(text):
        raise QuantUIError(f"{where} holds {fault.group()!a}, which is not a character of text. Remove it.")
    return text.replace("\r\n", "\n")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise QuantUIError(f"Cannot read {path}: {cause}. Give the path of a readable text file.") from error


def _require_text(text: str, path: Path, first_line: int) -> None:
    if fault := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        raise QuantUIError(f"{path}, line {line}, is not UTF-8 text. Save the file in UTF-8 (in Excel, CSV UTF-8).")
