"""Log-probabilities of tokens."""

import numpy as np

from quantui.backends.decoder import Row
from quantui.core.errors import QuantUIError
from quantui.engine.detokenizer import Detokenizer
from quantui.engine.processor import Processor
from quantui.engine.reply import Candidate, TokenScore
from quantui.engine.sampler import DAMAGED

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def score_token(processor: Processor, row: Row, token: int, text: str, top: int) -> TokenScore:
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
    best = tuple(Candidate(leader, processor.token_bytes(leader), logprob(leader)) for leader in leaders[:top])
    return TokenScore(token, processor.token_bytes(token), text, logprob(token), best)


class PromptScorer:
    """Scores the tokens from `first` on, which the model did not draw, as the rows that predict them come."""

    def __init__(self, processor: Processor, tokens: list[int], first: int, top: int) -> None:
        self.scores: list[TokenScore] = []
        self.position = first - 1
        """That of the next row."""
        self._processor, self._tokens, self._top = processor, tokens, top
        self._detokenizer = Detokenizer(processor.tokenizer, special=not first)
        if not first:  # No row predicts a text's first token.
            self.scores.append(TokenScore(tokens[0], processor.token_bytes(tokens[0]), self._advance(), np.nan, ()))

    def add(self, rows: list[Row]) -> None:
        for row in rows[: len(self._tokens) - 1 - self.position]:
            text = self._advance()
            self.scores.append(score_token(self._processor, row, self._tokens[self.position], text, self._top))

    def _advance(self) -> str:
        self.position += 1
        return self._detokenizer.add([self._tokens[self.position]], last=self.position == len(self._tokens) - 1)
