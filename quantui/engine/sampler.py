"""Draws the next token. In NumPy, since torch would wake threads that compete with the engine's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from quantui.backends.decoder import Logits
from quantui.core.errors import QuantUIError
from quantui.engine.logits_processors import LogitsProcessors
from quantui.engine.reply import ExtraSampling, Sampling

DAMAGED = "The model's output is not a number, so its weights are damaged. Quantize it again."


def penalized(logits: Logits, extra: ExtraSampling, reply: Sequence[int]) -> Logits:
    logits = logits.copy()
    for token, bias in extra.logit_bias:
        logits[token] += bias
    if reply:
        seen, counts = np.unique(reply, return_counts=True)
        logits[seen] -= extra.presence_penalty + extra.frequency_penalty * counts
    return logits


class Sampler:
    """Applies the repetition penalty, temperature, top-k, top-p and min-p, in that order. None turns one off."""

    def __init__(self, settings: Sampling, processors: LogitsProcessors | None = None) -> None:
        self._settings, self._processors = settings, processors
        self._random = np.random.default_rng(settings.seed)

    def draw(self, logits: Logits, history: Sequence[int], allowed: NDArray[np.bool_] | None = None) -> int:
        if self._processors:
            logits = self._processors.ban(logits, history)
        if (penalty := self._settings.repetition_penalty or 1) != 1:
            seen = np.array(history)
            logits = logits.copy()
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if allowed is None:
            return self._choose(logits)
        # Outside a string a grammar allows few tokens, and to draw among those alone pays for its mask.
        few = np.flatnonzero(allowed) if np.count_nonzero(allowed) < len(allowed) // 4 else None
        logits = np.where(allowed, logits, np.float32(-np.inf)) if few is None else logits[few]
        if logits.max(initial=-np.inf) == -np.inf:
            raise QuantUIError("The grammar allows only tokens that the generation settings ban. Loosen either.")
        return self._choose(logits) if few is None else int(few[self._choose(logits)])

    def _choose(self, logits: Logits) -> int:
        settings, best = self._settings, int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise QuantUIError(DAMAGED)
        if (temperature := 1 if settings.temperature is None else settings.temperature) < 1e-6:
            return best
        weights = np.exp(np.maximum((logits - logits[best]) / temperature, -80))  # Denormals are slow.
        candidates = _likely(weights, settings.top_k or 0, settings.top_p or 1, settings.min_p or 0)
        kept = self._processors.cut(weights[candidates]) if self._processors else weights[candidates]
        mass = kept.cumsum(dtype=np.float64)
        return int(candidates[mass.searchsorted(self._random.random() * mass[-1])])


def _likely(weights: Logits, top_k: int, top_p: float, min_p: float) -> NDArray[np.intp]:
    """The tokens that may be drawn. The likeliest has the weight 1."""
    if 0 < top_k < len(weights):
        weights[np.argpartition(weights, -top_k)[:-top_k]] = 0
    total = float(weights.sum())
    # Tokens under this floor cannot add up to the mass that top-p cuts, so they need no sorting.
    candidates = np.flatnonzero(weights >= min(1, max(1e-12, min_p, (1 - top_p) * total / len(weights))))
    if top_p == 1:
        return candidates
    candidates = candidates[np.argsort(-weights[candidates])]
    return candidates[: weights[candidates].cumsum(dtype=np.float64).searchsorted(top_p * total) + 1]
