"""Lets a step go back in a model whose state only moves forwards, by reading its text again."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from quantui.backends.decoder import Step
from quantui.backends.footprint import PROMPT_CHUNK

_Result = TypeVar("_Result")


class Rewinder:
    def __init__(self) -> None:
        self._texts: dict[int, list[int]] = {}
        self._reached: dict[int, int] = {}
        """Where each slot's state stands. One whose pass was cut short is missing."""

    def run(self, steps: Sequence[Step], advance: Callable[[Sequence[Step]], _Result]) -> _Result:
        """`advance` is only ever given steps that start a text, or go on from its end."""
        if any(step.position > len(self._texts.get(step.slot, ())) for step in steps):
            raise ValueError("A step starts past the end of its slot's text.")
        for slot, position, tokens, *_ in steps:
            text = self._texts.setdefault(slot, [])
            if self._reached.pop(slot, 0) != position:
                for first in range(0, position, PROMPT_CHUNK):
                    advance([Step(slot, first, text[first : min(position, first + PROMPT_CHUNK)], 0)])
            text[position:] = tokens
        result = advance(steps)
        self._reached |= {step.slot: step.position + len(step.tokens) for step in steps}
        return result

    def reusable(self, slot: int, position: int) -> int:
        return position if self._reached.get(slot) == position else 0

    def release(self, slot: int) -> None:
        self._texts.pop(slot, None)
        self._reached.pop(slot, None)
