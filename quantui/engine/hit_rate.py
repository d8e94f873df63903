"""How often a kind of guess has lately been right."""

_WORTH_OF_PRIOR = 5  # In guesses.
_KEPT_BY_GUESS, _KEPT_BY_WAIT = 0.98, 0.995


class HitRate:
    def __init__(self, prior: float) -> None:
        self.chance = self._prior = prior
        self._hits = self._guesses = 0.0

    def note(self, hit: bool) -> None:
        self._hits += hit
        self._guesses += 1
        self.fade(_KEPT_BY_GUESS)

    def fade(self, kept: float = _KEPT_BY_WAIT) -> None:
        """Back towards the prior, so that a kind which was given up is tried again."""
        self._hits *= kept
        self._guesses *= kept
        self.chance = (self._hits + _WORTH_OF_PRIOR * self._prior) / (self._guesses + _WORTH_OF_PRIOR)
