"""Continuous batching: between any two forward passes, sequences may join, finish, pause or be aborted."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, takewhile
from time import perf_counter
from typing import NamedTuple

from quantui.backends.decoder import Decoder, Step, forward_rows
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.engine.prefixes import shared_length
from quantui.engine.request import Event
from quantui.engine.sequence import Sequence
from quantui.engine.speculation import Speculator

PREFILL_BESIDE_DECODE = 32
"""Prompt tokens in a pass that others are waiting on for their next token."""
LEAST_SHARED = 32
"""A shorter prefix is computed again, which takes no longer than a pass that ends at it."""

Events = list[tuple[int, Event]]
"""Each with the id of its request."""


class _Wait(NamedTuple):
    """For an older sequence to compute the first `length` tokens, which both have."""

    leader: Sequence
    length: int


class Scheduler:
    """Each running sequence has a slot, whose KV cache stays behind for a later one with the same prefix.

    A prefix that another slot holds is copied from there, and one that another is about to compute is waited for.
    """

    def __init__(
        self,
        decoder: Decoder,
        slots: int,
        speculator: Speculator | None = None,
        prefill_beside_decode: int = PREFILL_BESIDE_DECODE,
    ) -> None:
        self._decoder, self._speculator, self._prefill_beside_decode = decoder, speculator, prefill_beside_decode
        self._waiting = deque[Sequence]()
        self._running: dict[int, Sequence] = {}
        """By slot, oldest first."""
        self._free: dict[int, list[int]] = {slot: [] for slot in range(slots)}
        """What each free slot still has in its cache, least recently used first."""
        self._waits: dict[int, _Wait] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting and self._free) or not all(each.paused for each in self._running.values())

    def add(self, sequences: Iterable[Sequence]) -> None:
        """One that was aborted may be added again, and recomputes what its cache has lost."""
        self._waiting += sequences

    def resume(self, request_id: int) -> None:
        for sequence in self._running.values():
            sequence.paused &= sequence.request_id != request_id

    def abort(self, *request_ids: int) -> None:
        self._waiting = deque(each for each in self._waiting if each.request_id not in request_ids)
        for slot in [slot for slot, each in self._running.items() if each.request_id in request_ids]:
            self._free_slot(slot)

    def resize(self, slots: int) -> None:
        """Only while nothing runs."""
        self.release_caches(keep=slots)
        self._free = {slot: self._free.get(slot, []) for slot in range(slots)}

    def release_caches(self, keep: int = 0) -> None:
        """Of the free slots from the number `keep` on."""
        for slot in [slot for slot in self._free if slot >= keep]:
            self._release(slot)

    def step(self) -> Events:
        """One forward pass. If it fails, each step runs alone, so that only the requests at fault end."""
        started = perf_counter()
        for slot, (leader, length) in list(self._waits.items()):
            if leader.computed >= length or leader.paused or leader not in self._running.values():
                del self._waits[slot]
                self._share_prefix(slot)
        while self._waiting and self._free:
            self._allocate(self._waiting.popleft())
        steps = self._schedule()
        if len(steps) > 1:
            with suppress(Exception):
                return self._run(steps, started)
            self.release_caches()  # Memory may be what ran out.
        events: Events = []
        for step in steps:
            if sequence := self._running.get(step.slot):  # Unless its request has just failed.
                try:
                    events += self._run([step], started)
                except Exception as error:
                    self.abort(sequence.request_id)
                    self.release_caches()  # Its own may be half written.
                    events.append((sequence.request_id, error))
        return events

    def _run(self, steps: list[Step], started: float) -> Events:
        """Raises only if the pass itself fails, and then no sequence has advanced."""
        rows = iter(forward_rows(self._decoder, steps))
        if self._speculator:
            self._speculator.observe(steps)
        events: Events = []
        failures: dict[int, Event] = {}
        for step in steps:
            sequence = self._running[step.slot]
            try:
                outputs = sequence.update(step, list(islice(rows, step.outputs)), started)
                if sequence.computed == sequence.opening >= LEAST_SHARED:
                    self._decoder.bookmark(step.slot)
                events += ((sequence.request_id, output) for output in outputs)
            except Exception as error:
                failures[sequence.request_id] = error
            if sequence.finished:
                self._free_slot(step.slot)
        if failures:
            self.abort(*failures)
        return [*events, *failures.items()]

    def _allocate(self, sequence: Sequence) -> None:
        """The slot that holds most of its prompt, unless that would spoil more of a cache than it reuses."""
        free = self._free
        shared = {
            slot: self._decoder.reusable(slot, min(shared_length(cached, sequence.tokens), sequence.first_needed))
            for slot, cached in free.items()
        }
        worthwhile = [slot for slot, length in shared.items() if length and 2 * length >= len(free[slot])]
        if _runs_aside(sequence):
            slot = min(free, key=lambda slot: len(free[slot]))
        else:
            otherwise = 0 if sequence.request.one_cache and 0 in free else next(iter(free))
            slot = max(worthwhile, key=shared.__getitem__, default=otherwise)
        del free[slot]
        self._running[slot] = sequence
        sequence.reuse(shared[slot])
        self._share_prefix(slot)

    def _share_prefix(self, slot: int) -> None:
        sequence, running = self._running[slot], self._running
        if sequence.first_needed - sequence.computed < LEAST_SHARED:
            return
        texts = self._free | {other: each.tokens for other, each in running.items() if other != slot}
        shared = {
            other: min(shared_length(own, sequence.tokens), sequence.first_needed) for other, own in texts.items()
        }
        ready = {
            other: self._decoder.reusable(other, min(length, running[other].computed) if other in running else length)
            for other, length in shared.items()
        }
        # Only for an older one, so that no two wait for each other.
        older = takewhile(slot.__ne__, running)
        coming = [other for other in older if running[other].computed < shared[other] and not running[other].paused]
        best = max(sequence.computed, *ready.values(), 0)
        if coming and shared[leader := max(coming, key=shared.__getitem__)] - best >= LEAST_SHARED:
            self._waits[slot] = _Wait(running[leader], shared[leader])
        elif best - sequence.computed >= LEAST_SHARED:
            sequence.reuse(0)
            with suppress(Exception):  # Computing it again is always right, and says so if memory has run out.
                self._decoder.copy(max(ready, key=ready.__getitem__), slot, best)
                sequence.reuse(best)

    def _free_slot(self, slot: int) -> None:
        self._waits.pop(slot, None)
        sequence = self._running.pop(slot)
        self._free[slot] = sequence.tokens[: sequence.computed]
        if _runs_aside(sequence):
            self._release(slot)

    def _release(self, slot: int) -> None:
        self._free[slot] = []
        self._decoder.release(slot)
        if self._speculator:
            self._speculator.release(slot)

    def _schedule(self) -> list[Step]:
        """Each decode gets a token. Half the prefill budget is the oldest's, and the shortest take the rest."""
        ready = {slot: each for slot, each in self._running.items() if not each.paused and slot not in self._waits}
        left = {slot: self._to_prefill(sequence) for slot, sequence in ready.items()}
        decoding = {slot: self._running[slot] for slot, tokens in left.items() if not tokens}
        left = {slot: tokens for slot, tokens in left.items() if tokens}
        # Beside a prompt the multipliers are busy, so guesses would not come cheap.
        guesses = self._speculator.propose(decoding) if self._speculator and not left else {}
        steps = [sequence.decoding_step(slot, guesses.get(slot, [])) for slot, sequence in decoding.items()]
        if not left:
            return steps
        budget = min(self._prefill_beside_decode, PROMPT_CHUNK - len(steps)) if steps else PROMPT_CHUNK
        oldest = next(iter(left))
        shares = dict.fromkeys(left, 0) | {oldest: min(left[oldest], budget // 2)}
        for slot in sorted(left, key=left.__getitem__):
            shares[slot] += min(left[slot] - shares[slot], budget - sum(shares.values()))
        return steps + [self._running[slot].step(slot, share) for slot, share in shares.items() if share]

    def _to_prefill(self, sequence: Sequence) -> int:
        """A pass ends where others will go on from, since a recurrent state can be copied only near its end."""
        ends = [length for leader, length in self._waits.values() if leader is sequence]
        ends += [sequence.opening] if sequence.opening >= LEAST_SHARED else []
        return min([sequence.prefill_tokens, *(end - sequence.computed for end in ends if end > sequence.computed)])


def _runs_aside(sequence: Sequence) -> bool:
    """Scoring a reply must not slow the chat's next turn, unless memory may have no room for a second cache."""
    return bool(sequence.request.continuation) and 2 * len(sequence.tokens) <= sequence.request.context
