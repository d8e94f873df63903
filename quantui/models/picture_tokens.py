"""A picture in a list of tokens: each of its tokens is a negative number that brings its own row of embeddings.

No two pictures share a number. So whatever compares or copies tokens, as the prefix cache does, is right for pictures
too, and a backend that does not know of them finds a token outside the vocabulary.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Self

import numpy as np
from numpy.typing import NDArray

Place = tuple[int, int, int]
"""M-RoPE's positions: in time, down and across. For text they are the same."""
_NUMBERS = count(-1 << 32, -1 << 24)  # So far down that none can pass for an index from the end.


@dataclass(frozen=True, eq=False)
class EmbeddedPicture:
    rows: NDArray[np.float32]
    """[tokens, hidden], as transformers puts them in place of the embedding module's output."""
    placeholder: int
    """The token that the tokenizer has for each."""
    together: int = 0
    """Each run of so many tokens sees all of itself, in the layers that allow it."""
    columns: int = 0
    """Of the grid that its tokens lie on, under M-RoPE."""
    number: int = field(default_factory=_NUMBERS.__next__)

    def tokens(self) -> list["PictureToken"]:
        return [PictureToken(self, row) for row in range(len(self.rows))]


class PictureToken(int):
    picture: EmbeddedPicture
    row: int

    def __new__(cls, picture: EmbeddedPicture, row: int) -> Self:
        token = super().__new__(cls, picture.number - row)
        token.picture, token.row = picture, row
        return token

    def __deepcopy__(self, memo: object) -> Self:
        return self


def plain(tokens: Iterable[int]) -> list[int]:
    """As the tokenizer has them."""
    return [token.picture.placeholder if isinstance(token, PictureToken) else token for token in tokens]


def without_pictures(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if not isinstance(token, PictureToken)]


def behind(token: int) -> int:
    """How many of the tokens before it see it. A pass cannot begin between them and it."""
    return token.row % (token.picture.together or 1) if isinstance(token, PictureToken) else 0


def ahead(token: int) -> int:
    """How many of the tokens after it it sees. A pass cannot end before them."""
    return (token.picture.together or 1) - 1 - behind(token) if isinstance(token, PictureToken) else 0


def pass_end(tokens: Sequence[int], start: int, end: int) -> int:
    """`end`, moved back or else on, if it would part tokens that see each other."""
    if end == len(tokens) or not (back := behind(tokens[end])):
        return end
    return end - back if end - back > start else end + 1 + ahead(tokens[end])


def passes(tokens: Sequence[int], start: int, size: int) -> Iterator[tuple[int, int]]:
    """Where each starts and ends. Only a picture makes one longer than `size`."""
    while start < len(tokens):
        yield start, (start := pass_end(tokens, start, min(len(tokens), start + size)))


def shift_after(token: int) -> int:
    """What it adds to every later position: a grid takes only as many as its longer side has tokens."""
    if not (isinstance(token, PictureToken) and token.picture.columns) or token.row + 1 < len(token.picture.rows):
        return 0
    size, columns = len(token.picture.rows), token.picture.columns
    return max(size // columns, columns) - size


def places(tokens: Sequence[int], first: int) -> Iterator[Place]:
    """`first` is the first token's index in its text, plus the shifts of those before it."""
    for token in tokens:
        if isinstance(token, PictureToken) and token.picture.columns:
            start, (down, across) = first - token.row, divmod(token.row, token.picture.columns)
            yield start, start + down, start + across
        else:
            yield first, first, first
        first += 1 + shift_after(token)
