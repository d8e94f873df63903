"""One choice of a request, from its prompt to its last token."""

from dataclasses import replace
from time import perf_counter

from quantui.backends.decoder import Row, Step
from quantui.engine.generation import Generation, Setup
from quantui.engine.reply import CHAT_DEFAULTS, MAX_CONTEXT
from quantui.engine.scoring import GivenTokens, score_token
from quantui.engine.spelling import TextStream
from quantui.server.orders import Order, Piece
from quantui.server.prompts import prompts_of

_OPENAI_DEFAULTS = {**CHAT_DEFAULTS, "max_tokens": MAX_CONTEXT, "temperature": 1.0, "top_p": 1.0}
_MOST_SCORED = 64  # Prompt tokens in a pass, when each needs a whole row of logits.


class Choice:
    def __init__(self, setup: Setup, request: int, order: Order, index: int, prompt: list[int]) -> None:
        self.request, self._index = request, index
        self._setup, self._order, self._prompt_tokens = setup, order, len(prompt)
        seed = order.sampling.seed
        asked = replace(order.sampling, seed=None if seed is None else (seed + index % order.n) % 2**64)
        settings = setup.sampling(asked, _OPENAI_DEFAULTS)
        self._generation = Generation(
            setup, prompt, settings, steering=order.steering, continues_text=bool(order.texts)
        )
        self.tokens = self._generation.sequence
        self.computed = self._reused = 0
        self.finished = False
        self._echo: GivenTokens | None = None
        if order.echo and order.top_logprobs is not None:
            self._echo = GivenTokens(setup, prompt, order.top_logprobs, TextStream(setup.tokenizer, special=True))
            self._echo.add(None)

    @property
    def unread(self) -> int:
        """Tokens of the prompt that have yet to go through the model."""
        return max(0, self._prompt_tokens - self.computed)

    def begin(self, cached: int) -> None:
        """Its slot already holds this many of its tokens."""
        self.computed = self._reused = 0 if self._echo else min(cached, self._prompt_tokens - 1)

    def step(self, slot: int, room: int) -> Step:
        tokens = self.tokens[self.computed : self.computed + (min(room, _MOST_SCORED) if self._echo else room)]
        outputs = len(tokens) if self._echo else int(self.computed + len(tokens) == len(self.tokens))
        return Step(slot, self.computed, tokens, outputs)

    def absorb(self, step: Step, rows: list[Row]) -> list[Piece]:
        """What there is to tell, now that its step has run."""
        self.computed += len(step.tokens)
        if self._echo:
            for row in rows[: self._prompt_tokens - len(self._echo.scores)]:
                self._echo.add(row)
        if self.unread:
            return []
        pieces = [self._echoed()] if self._order.echo and self.computed == self._prompt_tokens else []
        if self._order.echo_only:
            self.finished = True
            return [pieces[0]._replace(finish_reason="length", cached_tokens=self._reused)]
        return [*pieces, self._draw(rows[-1])]

    def _draw(self, row: Row) -> Piece:
        reply, top, scores = self._generation.advance(row.logits, perf_counter()), self._order.top_logprobs, []
        # Scorers count a completion's tokens from its end, so the end token has its place there.
        if top is not None and (self._order.texts or len(self.tokens) > self.computed):
            scores.append(score_token(self._setup, row, self._generation.token, self._generation.piece, top))
        if not reply.finish_reason:
            return Piece(self._index, reply.delta, scores)
        self.finished = True
        return Piece(self._index, reply.delta, scores, False, reply.finish_reason, len(reply.tokens), self._reused)

    def _echoed(self) -> Piece:
        text = self._order.texts[self._index // self._order.n]
        if not isinstance(text, str):
            text = TextStream(self._setup.tokenizer, special=True).advance(text, last=True)
        scores, self._echo = self._echo.scores if self._echo else [], None
        return Piece(self._index, text, scores, echoed=True)


def choices_of(setup: Setup, request: int, order: Order) -> list[Choice]:
    """Refuses the whole order if any of it cannot run."""
    prompts = prompts_of(setup, order)
    return [Choice(setup, request, order, index, prompts[index // order.n]) for index in range(order.choices)]
