"""Draws the next token. In NumPy, since torch would wake threads that compete with the engine's."""

from collections.abc import Sequence

import numpy as np

from quantui.errors import QuantUIError
from quantui.runtime.decoder import Logits
from quantui.runtime.reply import Sampling, Steering

DAMAGED = "The model's output is not a number, so its weights are damaged. Quantize it again."


def steered(logits: Logits, steering: Steering, reply: Sequence[int]) -> Logits:
    logits = logits.copy()
    for token, bias in steering.logit_bias:
        logits[token] += bias
    if reply:
        seen, counts = np.unique(reply, return_counts=True)
        logits[seen] -= steering.presence_penalty + steering.frequency_penalty * counts
    return logits


class Sampler:
    """Applies the repetition penalty, temperature, top-k and top-p, in that order."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)

    def draw(self, logits: Logits, history: Sequence[int]) -> int:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.array(history)
            logits = logits.copy()
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise QuantUIError(DAMAGED)
        if settings.temperature < 1e-6:
            return best
        weights = np.exp(np.maximum((logits - logits[best]) / settings.temperature, -80))  # Denormals are slow.
        if 0 < settings.top_k < len(weights):
            weights[np.argpartition(weights, -settings.top_k)[: -settings.top_k]] = 0
        total = float(weights.sum())
        # Tokens under this floor cannot add up to the mass that top-p cuts, so they need no sorting.
        candidates = np.flatnonzero(weights >= min(1, max(1e-12, (1 - settings.top_p) * total / len(weights))))
        if settings.top_p < 1:
            candidates = candidates[np.argsort(-weights[candidates])]
        mass = weights[candidates].cumsum(dtype=np.float64)
        if settings.top_p < 1:
            mass = mass[: mass.searchsorted(settings.top_p * total) + 1]
        return int(candidates[mass.searchsorted(self._random.random() * mass[-1])])
