"""Continuous batching: between any two decoder passes, choices may join, finish or be withdrawn."""

import logging
from collections import deque
from itertools import islice
from typing import NamedTuple

from quantui.backends.decoder import Decoder, Step, forward_rows, shared_length
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.core.errors import QuantUIError
from quantui.engine.generation import Setup
from quantui.server.choice import Choice, choices_of
from quantui.server.orders import Accepted, ApiError, Event, Order

log = logging.getLogger(__name__)

PROMPT_BESIDE_REPLIES = 32
"""Prompt tokens in a pass that others are waiting on for their next token."""

Events = list[tuple[int, Event]]
"""Each with the number of its request."""


class Prepared(NamedTuple):
    choices: list[Choice]
    per_prompt: int
    refusal: ApiError | None = None


class Scheduler:
    def __init__(self, setup: Setup, decoder: Decoder, slots: int) -> None:
        self._setup, self._decoder = setup, decoder
        self._waiting = deque[Choice]()
        self._running: dict[int, Choice] = {}
        """By slot, oldest first."""
        self._free: dict[int, list[int]] = {slot: [] for slot in range(slots)}
        """What each free slot still has in its cache, longest unused first."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def prepare(self, request: int, order: Order) -> Prepared:
        """May run on another thread, beside the passes."""
        try:
            return Prepared(choices_of(self._setup, request, order), order.n)
        except Exception as error:
            return Prepared([], order.n, _api_error(error))

    def submit(self, request: int, prepared: Prepared) -> Events:
        choices, per_prompt, refusal = prepared
        if refusal:
            return [(request, refusal)]
        self._waiting += choices
        return [(request, Accepted(sum(choice.unread for choice in choices) // per_prompt))]

    def withdraw(self, request: int) -> None:
        self._waiting = deque(choice for choice in self._waiting if choice.request != request)
        for slot in [slot for slot, choice in self._running.items() if choice.request == request]:
            self._vacate(slot)

    def release_caches(self) -> None:
        for slot, cached in self._free.items():
            cached.clear()
            self._decoder.release(slot)

    def run_pass(self) -> Events:
        while self._waiting and self._free:
            self._seat(self._waiting.popleft())
        steps, events = self._steps(), Events()
        choices = [self._running[step.slot] for step in steps]
        try:
            rows = iter(forward_rows(self._decoder, steps))
        except Exception as error:
            failures = dict.fromkeys((choice.request for choice in choices), _api_error(error))
            for request in failures:
                self.withdraw(request)
            self.release_caches()  # They may be half written, and memory may be what ran out.
            return list(failures.items())
        failures = {}
        for step, choice in zip(steps, choices, strict=True):
            try:
                events += ((choice.request, piece) for piece in choice.absorb(step, list(islice(rows, step.outputs))))
            except Exception as error:
                failures[choice.request] = _api_error(error)
            if choice.finished:
                self._vacate(step.slot)
        for request in failures:
            self.withdraw(request)
        return [*events, *failures.items()]

    def _seat(self, choice: Choice) -> None:
        """In the slot that holds most of its prompt, unless that would spoil more of a cache than it reuses."""
        shared = {slot: shared_length(cached, choice.tokens) for slot, cached in self._free.items()}
        worthwhile = [slot for slot, length in shared.items() if length and 2 * length >= len(self._free[slot])]
        slot = max(worthwhile, key=shared.__getitem__, default=next(iter(self._free)))
        del self._free[slot]
        self._running[slot] = choice
        choice.begin(shared[slot])

    def _vacate(self, slot: int) -> None:
        choice = self._running.pop(slot)
        self._free[slot] = choice.tokens[: choice.computed]

    def _steps(self) -> list[Step]:
        """Every reply gets a token. Half the room for prompts is the oldest's, and the shortest take the rest."""
        steps = [choice.step(slot, 1) for slot, choice in self._running.items() if not choice.unread]
        unread = {slot: choice.unread for slot, choice in self._running.items() if choice.unread}
        if not unread:
            return steps
        room, oldest = PROMPT_BESIDE_REPLIES if steps else PROMPT_CHUNK, next(iter(unread))
        shares = dict.fromkeys(unread, 0) | {oldest: min(unread[oldest], room // 2)}
        for slot in sorted(unread, key=unread.__getitem__):
            shares[slot] += min(unread[slot] - shares[slot], room - sum(shares.values()))
        return steps + [self._running[slot].step(slot, share) for slot, share in shares.items() if share]


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, QuantUIError):
        return ApiError(500, str(error))
    log.error("Unexpected error", exc_info=error)
    return ApiError(500, f"Unexpected {type(error).__name__}: {error}. The server's log has the details.")
