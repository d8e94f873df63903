"""Lets a step go back in a model whose state only moves forwards, by reading its text again."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from quantui.backends.decoder import Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.models.picture_tokens import passes

_Result = TypeVar("_Result")


class Rewinder:
    def __init__(self, restore: Callable[[int], object]) -> None:
        """`restore` puts a slot's state back to what it was at its bookmark."""
        self._restore = restore
        self._bookmarks: dict[int, int] = {}
        self._texts: dict[int, list[int]] = {}
        self._reached: dict[int, int] = {}
        """Where each slot's state stands. One whose pass was cut short is missing."""

    def run(self, steps: Sequence[Step], advance: Callable[[Sequence[Step]], _Result]) -> _Result:
        """`advance` is only ever given steps that start a text, or go on from its end."""
        if any(step.position > len(self._texts.get(step.slot, ())) for step in steps):
            raise ValueError("A step starts past the end of its slot's text.")
        for slot, position, tokens, *_ in steps:
            text = self._texts.setdefault(slot, [])
            if self._bookmarks.get(slot, 0) > position:
                del self._bookmarks[slot]
            if self._reached.pop(slot, 0) != position:
                if start := self._bookmarks.get(slot, 0):
                    self._restore(slot)
                for first, end in passes(text[:position], start, PROMPT_CHUNK):
                    advance([Step(slot, first, text[first:end], 0)])
            text[position:] = tokens
        result = advance(steps)
        self._reached |= {step.slot: step.position + len(step.tokens) for step in steps}
        return result

    def reusable(self, slot: int, position: int) -> int:
        if self._reached.get(slot) == position:
            return position
        return bookmark if (bookmark := self._bookmarks.get(slot, 0)) <= position else 0

    def bookmark(self, slot: int) -> None:
        self._bookmarks[slot] = self._reached[slot]

    def copy(self, source: int, target: int) -> None:
        self._texts[target] = self._texts[source][:]
        for positions in (self._reached, self._bookmarks):
            if source in positions:
                positions[target] = positions[source]

    def release(self, slot: int) -> None:
        for each in (self._texts, self._reached, self._bookmarks):
            each.pop(slot, None)
