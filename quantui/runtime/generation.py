"""Replies in the making: one at a time, or many in a batch."""

from collections import deque
from collections.abc import Sequence
from time import perf_counter

from transformers import PreTrainedTokenizerBase

from quantui.runtime.decoder import CachedDecoder, Logits
from quantui.runtime.reply import FinishReason, Reply, Sampling
from quantui.runtime.sampler import Sampler
from quantui.runtime.text import TextStream


class Generation:
    def __init__(
        self,
        prompt: list[int],
        settings: Sampling,
        context: int,
        tokenizer: PreTrainedTokenizerBase,
        stop_tokens: frozenset[int],
        backend: str,
        notice: str,
    ) -> None:
        self.sequence = list(prompt)
        self.finish_reason: FinishReason | None = None
        self._prompt_tokens, self._limit = len(prompt), min(settings.max_tokens, context - len(prompt))
        self._sampler, self._pieces = Sampler(settings), TextStream(tokenizer)
        self._stop_tokens, self._backend, self._notice = stop_tokens, backend, notice
        self._text = ""
        self._first_seconds = self._later_seconds = 0.0

    def advance(self, logits: Logits, started: float) -> Reply:
        """Draw one token. `started` is when work on its logits began."""
        step = len(self.sequence) - self._prompt_tokens
        token = self._sampler.draw(logits, self.sequence)
        if token in self._stop_tokens:
            self.finish_reason = "stop"
        else:
            self.sequence.append(token)
            self.finish_reason = "length" if step == self._limit - 1 else None
        tokens = self.sequence[self._prompt_tokens :]
        delta = self._pieces.advance(tokens, last=self.finish_reason is not None)
        self._text += delta
        if step:
            self._later_seconds += perf_counter() - started
        else:
            self._first_seconds = perf_counter() - started
        return Reply(
            text=self._text,
            delta=delta,
            tokens=tokens,
            finish_reason=self.finish_reason,
            backend=self._backend,
            tokens_per_second=step / self._later_seconds if step else 1 / self._first_seconds,
            time_to_first_token=self._first_seconds,
            prompt_tokens=self._prompt_tokens,
            notice=self._notice,
        )


def generate_together(decoder: CachedDecoder, generations: Sequence[Generation], batch: int) -> list[Reply]:
    """Finish them all, `batch` at a time. One that ends hands its slot, and any prefix they share, to the next."""
    waiting, running = deque(generations), dict[int, Generation]()
    replies: dict[Generation, Reply] = {}
    try:
        while waiting or running:
            for slot in range(batch):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            started = perf_counter()
            logits = decoder.batch_logits({slot: generation.sequence for slot, generation in running.items()})
            for generation, row in zip(running.values(), logits, strict=True):
                replies[generation] = generation.advance(row, started)
            running = {slot: generation for slot, generation in running.items() if not generation.finish_reason}
    finally:
        for slot in range(1, batch):
            decoder.release(slot)
    return [replies[generation] for generation in generations]
