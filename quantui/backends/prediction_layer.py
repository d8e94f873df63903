"""Drafts with a model's own multi-token-prediction layer.

Its input at a position is the model's final state there, with the token that follows. For each further guess, its own
last state stands in for the model's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantui.backends.decoder import MOST_DRAFTED, Logits, Step
from quantui.backends.drafter import Guess, likeliest
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.runner import NetworkRunner, States

_MOST_UNREAD = 64  # States. Reading many at once is cheaper, and they would otherwise pile up while it does not pay.


@dataclass
class _Unread:
    """The model's tokens and states from `position` on. The layer's cache holds all before that."""

    position: int
    tokens: list[int]
    states: States

    def take(self, count: int) -> States:
        taken = self.states[:count]
        self.position, self.tokens, self.states = self.position + count, self.tokens[count:], self.states[count:]
        return taken


class PredictionLayer:
    def __init__(self, runner: NetworkRunner, head: Callable[[States], Logits]) -> None:
        self._runner, self._head = runner, head
        self._unread: dict[int, _Unread] = {}
        self._own: dict[int, States] = {}
        """The state that gave each slot's last guess."""

    def follow(self, step: Step, states: States) -> None:
        """The model has run this step, and these are the states of all its tokens."""
        earlier = self._unread.get(step.slot)
        if earlier and (kept := step.position - earlier.position) > 0:
            tokens, states = [*earlier.tokens[:kept], *step.tokens], np.concatenate([earlier.states[:kept], states])
            unread = _Unread(earlier.position, tokens, states)
        else:
            # Where a prompt branches off, one cached position keeps the old text's next token. Only guesses feel that.
            unread = _Unread(step.position, [*step.tokens], states)
        self._unread[step.slot] = unread
        while len(unread.tokens) > _MOST_UNREAD:
            count = min(PROMPT_CHUNK, len(unread.tokens) - MOST_DRAFTED - 1)  # The last may yet be taken back.
            self._runner.run([Step(step.slot, unread.position, unread.tokens[1 : count + 1], 0)], unread.states[:count])
            unread.take(count)

    def catch_up(self, slot: int, tokens: Sequence[int], budget: int) -> bool:
        unread = self._unread.get(slot)
        return unread is not None and 0 < len(tokens) - 1 - unread.position <= len(unread.tokens)

    def guess(self, texts: Mapping[int, Sequence[int]], guessed: int) -> list[Guess]:
        given = [
            self._own[slot] if guessed else self._unread[slot].take(len(text) - 1 - self._unread[slot].position)
            for slot, text in texts.items()
        ]
        steps = [
            Step(slot, len(text) - 1 - len(rows), text[-len(rows) :], 1, guessed)
            for (slot, text), rows in zip(texts.items(), given, strict=True)
        ]
        states = self._runner.run(steps, np.concatenate(given))
        self._own = {slot: states[row : row + 1] for row, slot in enumerate(texts)}
        return [likeliest(row) for row in self._head(states)]

    def release(self, slot: int) -> None:
        self._unread.pop(slot, None)
        self._runner.slots.pop(slot, None)
