"""Chooses the guesses that a pass checks: those that promise the most tokens a second, and often none.

A guess never changes a reply. Each token is drawn from the model's own logits, and a right guess only means that the
logits of the next are there already.
"""

import logging
from bisect import bisect
from collections.abc import Iterable, Mapping
from itertools import accumulate, islice, repeat
from operator import mul
from time import perf_counter
from typing import NamedTuple

from quantui.backends.decoder import Step
from quantui.backends.drafter import Drafter
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.core.errors import QuantUIError
from quantui.engine.hit_rate import HitRate
from quantui.engine.lookup import Lookup
from quantui.engine.pass_costs import PassCosts
from quantui.engine.sequence import Sequence

log = logging.getLogger(__name__)

_LEAST_GAIN = 1.05  # Chances and costs are both estimates.
_LEAST_REACH = 0.1
_DRAFTER_PRIOR = 0.75
_CONFIDENCES, _CONFIDENCE_PRIORS = (0.3, 0.5, 0.7, 0.9), (0.25, 0.45, 0.6, 0.8, 0.95)


class _Chain(NamedTuple):
    tokens: list[int]
    reaches: list[float]
    """For each, the chance that it and all before it are right."""


class _Guessing:
    """What is known of the guesses for one sequence."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence, self.lookup = sequence, Lookup(sequence.tokens)
        self.drafter_rate, self.by_confidence = HitRate(_DRAFTER_PRIOR), [*map(HitRate, _CONFIDENCE_PRIORS)]
        self.unsettled: list[tuple[int, int, HitRate]] = []
        """The drafter's last guesses: the place, the token and its kind."""

    def settle(self) -> None:
        tokens = self.sequence.tokens
        self.lookup.follow(tokens)
        if not self.unsettled:
            self.drafter_rate.fade()
        for place, token, kind in self.unsettled:
            if place < len(tokens):
                for rate in (kind, self.drafter_rate):
                    rate.note(tokens[place] == token)
                if tokens[place] != token:
                    break
        self.unsettled = []


class Speculator:
    def __init__(self, most: int, drafter: Drafter | None = None, looks_up: bool = True) -> None:
        """A pass checks `most` guesses at most, over all its sequences."""
        self._most, self._drafter, self._looks_up = most, drafter, looks_up
        self._costs, self._guessing = PassCosts(), dict[int, _Guessing]()
        self._batch: dict[int, Sequence] = {}
        self._began: float | None = None
        """When the pass that it last proposed for began, until that has run."""

    def propose(self, batch: dict[int, Sequence]) -> dict[int, list[int]]:
        """Guesses by slot, for a pass in which these sequences decode and nothing else runs."""
        guesses, self._began = self._choose(batch), perf_counter()
        return guesses

    def observe(self, steps: list[Step]) -> None:
        """After every pass."""
        if self._began is not None and len(steps) == len(self._batch):
            self._costs.note_pass(sum(step.drafted for step in steps), perf_counter() - self._began)
        self._began = None

    def release(self, slot: int) -> None:
        self._guessing.pop(slot, None)
        if self._drafter:
            self._drafter.release(slot)

    def _choose(self, batch: dict[int, Sequence]) -> dict[int, list[int]]:
        if batch != self._batch:
            self._batch = batch
            self._costs.restart(len(batch))
        rooms = {slot: room for slot, sequence in batch.items() if (room := min(self._most, sequence.room_to_guess))}
        if self._costs.needs_plain_pass or not rooms:
            return {}
        for slot in rooms:
            if slot not in self._guessing or self._guessing[slot].sequence is not batch[slot]:
                self._guessing[slot] = _Guessing(batch[slot])
            self._guessing[slot].settle()
        chains = {slot: self._look_up(slot, room) for slot, room in rooms.items()}
        try:
            drafted = self._draft(self._drafter, chains, rooms) if self._drafter else {}
        except QuantUIError as error:
            log.warning("Drafting failed, so replies go on without it. %s", error)
            drafted, self._drafter = {}, None
        chains |= drafted
        ranked = sorted(((reach, slot) for slot, chain in chains.items() for reach in chain.reaches), reverse=True)
        rate, count = self._best([reach for reach, _ in ranked], 0)
        # A pass that a drafter has worked for must not be timed as a plain one.
        chosen = [slot for _, slot in ranked[: count if drafted or rate >= _LEAST_GAIN else 0]]
        return {slot: chains[slot].tokens[: chosen.count(slot)] for slot in set(chosen)}

    def _look_up(self, slot: int, room: int) -> _Chain:
        reader = self._batch[slot].reader
        if certain := reader.certain()[:room]:
            return _Chain(certain, [1.0] * len(certain))
        chain, reach = _Chain([], []), 1.0
        for token, chance in islice(self._guessing[slot].lookup.guesses(), room if self._looks_up else 0):
            if (reach := reach * chance) < _LEAST_REACH:
                break
            chain.tokens.append(token)
            chain.reaches.append(reach)
        fitting = reader.fitting(chain.tokens)
        return _Chain(chain.tokens[:fitting], chain.reaches[:fitting])

    def _draft(self, drafter: Drafter, looked_up: Mapping[int, _Chain], rooms: Mapping[int, int]) -> dict[int, _Chain]:
        """For the sequences whose lookup is the worse guess, and for as long as another pass promises to pay."""
        guessing = self._guessing
        chains = {
            slot: _Chain([], [])
            for slot, chain in looked_up.items()
            if max(chain.reaches, default=0) < guessing[slot].drafter_rate.chance
        }
        if not self._pays_to_draft(looked_up, chains, rooms, 0):
            return {}
        budget = PROMPT_CHUNK // len(self._batch) ** 2 + 2 * self._most  # Others wait while it reads a prompt.
        chains = {slot: own for slot, own in chains.items() if drafter.catch_up(slot, self._batch[slot].tokens, budget)}
        for guessed in range(self._most):
            texts = {
                slot: self._batch[slot].tokens + own.tokens for slot, own in chains.items() if rooms[slot] > guessed
            }
            if not texts or (guessed and not self._pays_to_draft({**looked_up, **chains}, chains, rooms, guessed)):
                break
            started = perf_counter()
            for (slot, text), (token, confidence) in zip(texts.items(), drafter.guess(texts, guessed), strict=True):
                kind, chain = guessing[slot].by_confidence[bisect(_CONFIDENCES, confidence)], chains[slot]
                guessing[slot].unsettled.append((len(text), token, kind))
                chain.tokens.append(token)
                chain.reaches.append(kind.chance * min(chain.reaches, default=1))
            self._costs.note_drafting(perf_counter() - started)
        return chains

    def _pays_to_draft(
        self, so_far: Mapping[int, _Chain], drafting: Mapping[int, _Chain], rooms: Mapping[int, int], guessed: int
    ) -> bool:
        """Whether any number of further passes promises more than the guesses so far."""
        each = self._costs.of_drafting()
        now = max(self._best(_reaches(so_far.values()), guessed * each)[0], 0 if guessed else 1)
        reaches = _reaches({**so_far, **drafting}.values())
        hoped = [
            [*accumulate(repeat(self._guessing[slot].drafter_rate.chance, rooms[slot] - guessed), mul, initial=last)]
            for slot, chain in drafting.items()
            for last in [min(chain.reaches, default=1)]
        ]
        for more in range(1, max(map(len, hoped), default=0)):
            reaches = sorted([*reaches, *(own[more] for own in hoped if more < len(own))], reverse=True)
            if self._best(reaches, (guessed + more) * each)[0] > now * (1 if guessed else _LEAST_GAIN):
                return True
        return False

    def _best(self, reaches: list[float], drafting: float) -> tuple[float, int]:
        """The highest rate against plain decoding that some of these promise, and how many. The likeliest are first."""
        reaches, sequences = reaches[: self._most], len(self._batch)
        costs = self._costs.of_checking(len(reaches))[1:] if reaches else []
        rates = [
            (1 + gain / sequences) / (cost + drafting) for gain, cost in zip(accumulate(reaches), costs, strict=False)
        ]
        return (max(rates), rates.index(max(rates)) + 1) if rates else (0, 0)


def _reaches(chains: Iterable[_Chain]) -> list[float]:
    return sorted((reach for chain in chains for reach in chain.reaches), reverse=True)
