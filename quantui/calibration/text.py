"""UTF-8 files, read with or without a byte-order mark and with any line ends."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from quantui.errors import QuantUIError
from quantui.paths import bundled, typed_path

CHUNK_CHARACTERS = 65_536

# Undecodable bytes arrive as surrogates. NULs decode, but only UTF-16 and binary files have them.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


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
    """Each line that is not blank, with its number."""
    with _open(path) as file:
        for number, line in enumerate(file, start=1):
            _require_text(line, path, number)
            if not line.isspace():
                yield number, line


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise QuantUIError(f"Cannot read {path}: {error.strerror}. Give the path of a readable text file.") from error


def _require_text(text: str, path: Path, first_line: int) -> None:
    if fault := NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        raise QuantUIError(f"{path}, line {line}, is not UTF-8 text. Save the file as plain text in UTF-8.")
