"""What checking and making guesses cost on this machine, as measured, in plain passes."""

from collections import defaultdict, deque
from statistics import median_low

_KEPT_SAMPLES, _LEAST_SAMPLES = 5, 2  # One may be a stall.
_FORGOTTEN_AFTER = 500  # Passes. What seemed dear is not tried, so nothing else would correct it.
_PLAIN_EVERY = 48  # Passes, to keep the unit true.
_FIRST_SLOPE = 0.2
"""What a guess is taken to cost before any is measured, in a pass of one sequence."""
_HOPE = 0.7  # An untried width is taken to be cheaper than the trend, or it would stay untried.
_STRIDE = 4  # Guesses past the widest pass so far, since costs may rise sharply.
_DRAFTING = -1


class PassCosts:
    def __init__(self) -> None:
        self._passes = self._last_plain = self._sequences = 0
        self._plain = deque[float](maxlen=3)
        self._samples = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=_KEPT_SAMPLES))
        """By the number of sequences and of guesses."""
        self._known = defaultdict[int, dict[int, tuple[float, int]]](dict)
        """By the same two: the cost, and the pass that last showed it."""

    def restart(self, sequences: int) -> None:
        """Other sequences decode from now on, so a plain pass takes another time."""
        self._sequences = sequences
        self._plain.clear()

    @property
    def needs_plain_pass(self) -> bool:
        return len(self._plain) < _LEAST_SAMPLES or self._passes - self._last_plain >= _PLAIN_EVERY

    def note_pass(self, guesses: int, seconds: float) -> None:
        self._passes += 1
        if guesses:
            self._note(guesses, seconds)
        else:
            self._plain.append(seconds)
            self._last_plain = self._passes

    def note_drafting(self, seconds: float) -> None:
        self._note(_DRAFTING, seconds)

    def of_drafting(self) -> float:
        """Of one more guess for each sequence."""
        return self._measured().get(_DRAFTING, 0)

    def of_checking(self, most: int) -> list[float]:
        """Of a pass with no guess, with one, and so on up to `most`, or as far as it is safe to try."""
        costs = [1.0]
        for guesses, cost in sorted(self._measured().items()):
            start, steps = costs[-1], guesses - len(costs) + 1
            costs += (start + (cost - start) * step / steps for step in range(1, steps + 1))
            if guesses >= most:
                return costs[: most + 1]
        slope = _HOPE * max(0, costs[-1] - 1) / (len(costs) - 1) if len(costs) > 1 else _FIRST_SLOPE / self._sequences
        return costs + [costs[-1] + slope * step for step in range(1, min(_STRIDE, most + 1 - len(costs)) + 1)]

    def _note(self, guesses: int, seconds: float) -> None:
        samples = self._samples[self._sequences, guesses]
        samples.append(seconds / median_low(self._plain))
        if len(samples) >= _LEAST_SAMPLES:
            self._known[self._sequences][guesses] = median_low(samples), self._passes

    def _measured(self) -> dict[int, float]:
        known = self._known[self._sequences]
        for guesses in [guesses for guesses, (_, seen) in known.items() if self._passes - seen > _FORGOTTEN_AFTER]:
            del known[guesses], self._samples[self._sequences, guesses]
        return {guesses: cost for guesses, (cost, _) in known.items()}
