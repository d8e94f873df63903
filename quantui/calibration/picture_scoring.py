"""Scoring windows with pictures: a conversation to a window, so that no picture is cut or parted from its question."""

from collections.abc import Iterator
from itertools import islice, zip_longest

import numpy as np
import torch
from numpy.typing import NDArray

from quantui.calibration.checks import all_seen
from quantui.calibration.conversations import Conversation
from quantui.calibration.encoder import Encoder
from quantui.calibration.notes import Notes
from quantui.calibration.rows import Document
from quantui.calibration.seen import Seen
from quantui.calibration.sources import TextSource
from quantui.models.registry import model_spec

_ROWS_READ = 512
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
    in_turns = (each for group in zip_longest(*source.parts(count, notes)) for each in group if each)
    rows = list(islice(in_turns, max(_ROWS_READ, count)))
    if not (shown := [row for row in rows if isinstance(row, Conversation) and row.pictures]):
        return None
    longest, known = min(_LONGEST, model_spec(table.source).max_positions), 0
    windows: list[tuple[list[int], int]] = []
    for row in _spread(shown, count):
        if not (tokens := encoder.with_pictures(row, notes)):
            continue
        tokens = tokens if tokens[: len(encoder.opening)] == encoder.opening else encoder.opening + tokens
        first = (
            max(at for at, token in enumerate(tokens) if token < 0) + 2
        )  # The token that closes a picture is markup.
        if all(map(seen.covers, table.digests(torch.tensor(tokens)))):
            known += 1
        elif first >= longest:
            notes.remark(f"Rows whose pictures take over {longest:,} tokens are not scored. Scale the pictures down.")
        else:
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
    return padded, notes.sentences(source.name) + list(_warnings(source.name, rows, shown, known, scored.sum())), scored


def _spread(rows: list[Conversation], count: int) -> Iterator[Conversation]:
    """All of them, in an order whose first `count` are from all over."""
    stride = max(1, len(rows) // count)
    return (row for first in range(stride) for row in rows[first::stride])


def _warnings(name: str, rows: list[Document], shown: list[Conversation], known: int, tokens: int) -> Iterator[str]:
    if len(shown) < len(rows):
        yield f"Of {name}, only rows with pictures are scored. Score its other rows from a file of their own."
    if known:
        yield f"{known:,} of the rows to score on, in {name}, have pictures that calibration saw, and were not scored."
    if tokens < _FEW_TOKENS:
        yield f"{name} gives only {tokens} tokens after its pictures, so its score is rough. Give longer answers."
