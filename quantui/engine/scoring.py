"""Log-probabilities of tokens."""

import numpy as np

from quantui.backends.decoder import Row
from quantui.core.errors import QuantUIError
from quantui.engine.generation import Setup
from quantui.engine.reply import Candidate, TokenScore
from quantui.engine.sampler import DAMAGED
from quantui.engine.spelling import TextStream

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def score_token(setup: Setup, row: Row, token: int, text: str, top: int) -> TokenScore:
    """Every token that is reported gets its exact logit, however unlikely it is."""
    logits = row.logits.copy()
    contenders = min(len(logits), 3 * top)  # The head's rounding may have changed their order.
    leaders = np.argpartition(logits, -contenders)[len(logits) - contenders :].tolist()
    logits[[token, *leaders]] = row.exact([token, *leaders])
    if not np.isfinite(peak := logits.max()):
        raise QuantUIError(DAMAGED)
    normalizer = float(peak) + float(np.log(np.exp(np.maximum(logits - peak, -80)).sum()))  # Denormals are slow.

    def logprob(of: int) -> float:
        return max(float(logits[of]) - normalizer, _LEAST_LOGPROB)

    leaders.sort(key=lambda leader: (-logits[leader], leader))
    best = tuple(Candidate(leader, setup.speller(leader), logprob(leader)) for leader in leaders[:top])
    return TokenScore(token, setup.speller(token), text, logprob(token), best)


class GivenTokens:
    """Scores tokens that the model did not draw, as the rows that predict them come."""

    def __init__(self, setup: Setup, tokens: list[int], top: int, pieces: TextStream | None = None) -> None:
        self.scores: list[TokenScore] = []
        self._setup, self._tokens, self._top = setup, tokens, top
        self._pieces = pieces or TextStream(setup.tokenizer)

    def add(self, row: Row | None) -> None:
        """No row predicts a text's first token, so its log-probability is NaN."""
        count = len(self.scores) + 1
        token, text = self._tokens[count - 1], self._pieces.advance(self._tokens[:count], count == len(self._tokens))
        if row is None:
            self.scores.append(TokenScore(token, self._setup.speller(token), text, float("nan"), ()))
        else:
            self.scores.append(score_token(self._setup, row, token, text, self._top))
