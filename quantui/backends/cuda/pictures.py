"""What pictures change in a pass: their tokens' rows, where tokens lie for RoPE, and how far they see."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantui.backends.decoder import Step
from quantui.models.graph import Lookup
from quantui.models.picture_tokens import PictureToken, ahead, places, shift_after

Placed = tuple[int, int, int, int]
"""A token's three places, and the last position that it sees in a layer that sees ahead."""


def look_up(lookup: Lookup, table: Callable[[list[int]], Tensor], tokens: list[int]) -> Tensor:
    rows = table([lookup.picture_row if isinstance(token, PictureToken) else token for token in tokens])
    for row, token in enumerate(tokens if lookup.picture_factor else ()):
        if isinstance(token, PictureToken):
            rows[row] = torch.from_numpy(token.picture.rows[token.row] * lookup.picture_factor)
    return rows


def as_text(steps: Sequence[Step]) -> list[Placed]:
    return [(at, at, at, at) for step in steps for at in range(step.position, step.position + len(step.tokens))]


class Placer:
    def __init__(self) -> None:
        self._shifts: dict[int, dict[int, int]] = {}
        """By slot and position, what each picture's last token adds to the places after it."""

    def place(self, step: Step) -> list[Placed]:
        earlier = {at: shift for at, shift in self._shifts.get(step.slot, {}).items() if at < step.position}
        numbered = list(enumerate(step.tokens, step.position))
        self._shifts[step.slot] = earlier | {at: shift for at, token in numbered if (shift := shift_after(token))}
        own = places(step.tokens, step.position + sum(earlier.values()))
        return [(*place, at + ahead(token)) for place, (at, token) in zip(own, numbered, strict=True)]

    def copy(self, source: int, target: int) -> None:
        self._shifts[target] = self._shifts[source]

    def release(self, slot: int) -> None:
        self._shifts.pop(slot, None)
