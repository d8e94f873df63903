"""Drafts with a model's own multi-token-prediction layer.

Its input at a position is the model's final state there, with the token that follows. For each further guess, its own
last state stands in for the model's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from quantui.backends.decoder import MOST_DRAFTED, Logits, Step
from quantui.backends.drafter import Guess, likeliest
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.runner import NetworkRunner, States
from quantui.core.errors import QuantUIError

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
    """If one of its passes fails, it lets go of the model, whose own passes go on."""

    def __init__(self, model: NetworkRunner, runner: NetworkRunner, head: Callable[[States], Logits]) -> None:
        self._model, self._runner, self._head = model, runner, head
        model.follower, self._failure = self._follow, ""
        self._unread: dict[int, _Unread] = {}
        self._own: dict[int, States] = {}
        """The state that gave each slot's last guess."""

    def catch_up(self, slot: int, tokens: Sequence[int], budget: int) -> bool:
        if self._failure:
            raise QuantUIError(self._failure)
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
        with self._letting_go():
            states = self._runner.run(steps, np.concatenate(given))
            logits = self._head(states)
        self._own = {slot: states[row : row + 1] for row, slot in enumerate(texts)}
        return [likeliest(row) for row in logits]

    def copy(self, source: int, target: int, position: int) -> None:
        self.release(target)
        if source in self._unread:
            self._unread[target] = replace(self._unread[source])
            self._runner.copy(source, target, position)

    def release(self, slot: int) -> None:
        self._unread.pop(slot, None)
        self._runner.slots.pop(slot, None)

    def _follow(self, step: Step, states: States) -> None:
        """The model has run this step, and these are the states of all its tokens."""
        if self._failure:
            return
        earlier = self._unread.get(step.slot)
        if earlier and (kept := step.position - earlier.position) > 0:
            tokens, states = [*earlier.tokens[:kept], *step.tokens], np.concatenate([earlier.states[:kept], states])
            unread = _Unread(earlier.position, tokens, states)
        else:
            # Where a prompt branches off, one cached position keeps the old text's next token. Only guesses feel that.
            unread = _Unread(step.position, [*step.tokens], states)
        self._unread[step.slot] = unread
        with suppress(QuantUIError), self._letting_go():  # It is raised once a guess is wanted.
            while len(unread.tokens) > _MOST_UNREAD:
                count = min(PROMPT_CHUNK, len(unread.tokens) - MOST_DRAFTED - 1)  # The last may yet be taken back.
                reading = Step(step.slot, unread.position, unread.tokens[1 : count + 1], 0)
                self._runner.run([reading], unread.take(count))

    @contextmanager
    def _letting_go(self) -> Iterator[None]:
        try:
            yield
        except QuantUIError as error:
            self._model.follower, self._failure = None, str(error)
            self._unread.clear()
            self._runner.slots.clear()
            raise
