"""What a backend must provide: a forward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from quantui.core.errors import QuantUIError
from quantui.models.picture_tokens import PictureToken, ahead, behind, without_pictures

Logits = NDArray[np.float32]
MOST_DRAFTED = 16  # Also kMostUnsettled in kernels/graph.h.
_OUTSIDE = "A token lies outside the vocabulary."


class Step(NamedTuple):
    """Run `tokens` after the first `position` that a slot has cached, and give the logits of the last `outputs`."""

    slot: int
    position: int
    tokens: Sequence[int]
    """Some may be a picture's, as in `models/picture_tokens.py`."""
    outputs: int
    drafted: int = 0
    """How many of the slot's last tokens, this step's included, are guesses that the next step may take back."""


class Decoder(Protocol):
    """Each slot caches one sequence. It takes memory from its first step until it is released."""

    most_drafted: int
    """How many tokens it can take back at no cost."""
    general_path: str
    """Why transformers runs the model, or an empty string if QuantUI's own decoder does."""

    def forward(self, steps: Sequence[Step]) -> Logits:
        """The logits of one step after another. No step's depend on the others, and no two steps share a slot."""

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits | None:
        """The exact logits of `tokens` in a row that the last `forward` gave, or None if all of it was exact."""

    def reusable(self, slot: int, position: int) -> int:
        """How many of a slot's first `position` tokens a step can follow without any being worked out again."""

    def copy(self, source: int, target: int, position: int) -> None:
        """`target` loses what it held, and can go on from a position that is `reusable` in `source`."""

    def bookmark(self, slot: int) -> None:
        """Keeps the slot's present position reusable, which a window or a recurrent state would leave behind."""

    def release(self, slot: int) -> None: ...


class Row(NamedTuple):
    """The logits after one token. Until the next pass, `exact` gives any of them without the head's rounding."""

    logits: Logits
    exact: Callable[[Sequence[int]], Logits]


def forward_rows(decoder: Decoder, steps: Sequence[Step]) -> list[Row]:
    def exact(index: int, row: Logits, tokens: Sequence[int]) -> Logits:
        rescored = decoder.rescore(index, tokens)
        return row.take(tokens) if rescored is None else rescored

    return [Row(row, partial(exact, index, row)) for index, row in enumerate(decoder.forward(steps))]


def check_steps(steps: Sequence[Step], context: int, vocab: int, picture_width: int = 0) -> None:
    """For a backend whose kernels trust every position and token. One that takes pictures gives their rows' width."""
    if len({step.slot for step in steps}) < len(steps):
        raise ValueError("Two steps share a slot.")
    for _, position, tokens, outputs, drafted in steps:
        if not (0 <= position <= context - len(tokens) and 0 <= outputs <= len(tokens)):
            raise ValueError(f"{len(tokens)} tokens and {outputs} outputs at position {position} do not fit.")
        if not 0 <= drafted <= MOST_DRAFTED:
            raise ValueError(f"{drafted} guesses do not fit.")
        if min(tokens) < 0:
            _check_pictures(tokens, picture_width)
        if max(tokens) >= vocab:
            raise ValueError(_OUTSIDE)


def _check_pictures(tokens: Sequence[int], width: int) -> None:
    if min(without_pictures(tokens), default=0) < 0:
        raise ValueError(_OUTSIDE)
    if not width:
        raise QuantUIError("This backend takes no pictures. Load the model on one of the CPU's backends.")
    if behind(tokens[0]) or ahead(tokens[-1]):
        raise ValueError("A step parts tokens of a picture that see each other.")
    for rows in (picture.rows for picture in {token.picture for token in tokens if isinstance(token, PictureToken)}):
        if (rows.shape[1], rows.dtype, rows.flags.c_contiguous) != (width, np.float32, True):
            raise ValueError("A picture's rows do not fit the model.")
