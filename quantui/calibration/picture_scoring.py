"""Scoring windows with pictures: a conversation to a window, so that no picture is cut or parted from its question."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest

import numpy as np
from numpy.typing import NDArray

from quantui.calibration.checks import all_seen
from quantui.calibration.conversations import Conversation
from quantui.calibration.encoder import Encoder
from quantui.calibration.notes import Notes
from quantui.calibration.rows import Document
from quantui.calibration.seen import Seen
from quantui.calibration.sources import TextSource
from quantui.core.errors import QuantUIError
from quantui.models.registry import model_spec

_STRIDE, _MOST_STRETCHES = 8, 32
_LONGEST = 8192  # Tokens in a window.
_FEW_TOKENS = 128


def picture_windows(
    encoder: Encoder, source: TextSource, count: int, length: int, seen: Seen, notes: Notes
) -> tuple[NDArray[np.int64], list[str], NDArray[np.bool_]] | None:
    """The windows, warnings, and the tokens that count. None if the model can be shown no picture of the source.

    A window ends at most `length` tokens after its last picture, and only those count.
    """
    table = encoder.pictures
    if source.kind == "text" or not table or not table.source.config.get("vision_config"):
        return None
    rows = (each for group in zip_longest(*source.parts(count, notes)) for each in group if each)
    windows: list[tuple[list[int], int]] = []
    known = 0
    for row in _spread(rows, count, source.name, notes):
        with suppress(QuantUIError):  # The encoder notes what is wrong with a picture.
            if all(seen.covers(picture.read().digest) for picture in row.pictures):
                known += 1
                continue
        if not (tokens := encoder.with_pictures(row, notes)):
            continue
        tokens = tokens if tokens[: len(encoder.opening)] == encoder.opening else encoder.opening + tokens
        first = max(at for at, token in enumerate(tokens) if token < 0) + 2  # The one that closes a picture is markup.
        if first >= (longest := min(_LONGEST, model_spec(table.source).max_positions)):
            notes.remark(f"Rows whose pictures take over {longest:,} tokens are not scored. Scale the pictures down.")
        elif first < len(tokens):
            windows.append((tokens[: min(longest, first + length)], first))
        if len(windows) == count:
            break
    if known and not windows:
        raise all_seen(source.name)
    if not windows:
        return None

    padded = np.zeros((len(windows), max(len(tokens) for tokens, _ in windows)), np.int64)
    scored = np.zeros_like(padded, bool)
    for number, (tokens, first) in enumerate(windows):
        padded[number, : len(tokens)], scored[number, first : len(tokens)] = tokens, True
    return padded, notes.sentences(source.name) + list(_warnings(source.name, known, scored.sum())), scored


def _spread(rows: Iterator[Document], count: int, name: str, notes: Notes) -> Iterator[Conversation]:
    """Those with pictures, a stretch at a time, since each may hold megabytes. The first `count` span theirs."""
    for _ in range(_MOST_STRETCHES):
        stretch = list(islice(rows, _STRIDE * count))
        if not (shown := [row for row in stretch if isinstance(row, Conversation) and row.pictures]):
            return
        stride = max(1, len(shown) // count)
        if len(shown) < len(stretch):
            notes.remark(f"{name} has pictures, so its rows without are not scored. Put them in a file of their own.")
        yield from (row for first in range(stride) for row in shown[first::stride])


def _warnings(name: str, known: int, tokens: int) -> Iterator[str]:
    if known:
        yield f"{known:,} of the rows to score on, in {name}, have pictures that calibration saw, and were not scored."
    if tokens < _FEW_TOKENS:
        yield f"{name} gives only {tokens} tokens after its pictures, so its score is rough. Give longer answers."
