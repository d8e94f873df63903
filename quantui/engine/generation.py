"""Replies in the making: one at a time, or many in a batch."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from quantui.backends.decoder import CachedDecoder, Logits
from quantui.core.errors import QuantUIError, require_range
from quantui.engine.reply import FinishReason, Reply, Sampling, Steering
from quantui.engine.rules import Rules
from quantui.engine.sampler import Sampler, steered
from quantui.engine.spelling import Speller, StopStrings, TextStream
from quantui.formats.reader import Checkpoint
from quantui.models.spec import model_spec
from quantui.sources.chat_template import ChatTemplate
from quantui.sources.generation_config import read_generation_config

log = logging.getLogger(__name__)


class Setup:
    """What all of a loaded model's replies share."""

    def __init__(self, checkpoint: Checkpoint, backend: str, context: int) -> None:
        self.backend, self.context = backend, context
        self.vocab = model_spec(checkpoint.source).vocab
        self.tokenizer = checkpoint.tokenizer()
        self.speller = Speller(self.tokenizer)
        self.template = ChatTemplate(self.tokenizer)
        self.special = {
            id_: token.content for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        self.config = read_generation_config(checkpoint.folder, checkpoint.config)
        self.config.check_vocabulary(self.vocab)
        self.end_tokens = {*self.config.eos_token_id, self.tokenizer.eos_token_id} - {None}
        self.notice = ""
        if names := ", ".join(self.config.unsupported):
            self.notice = f"Replies may differ from transformers': the model asks for {names}, which QuantUI lacks."
            log.warning(self.notice)

    def sampling(self, asked: Sampling, defaults: Mapping[str, Any]) -> Sampling:
        """What is left out is the model's own, or else from `defaults`."""
        return asked.filled({**defaults, **self.config.sampling})

    def check_tokens(self, tokens: Sequence[int]) -> None:
        require_range("number of tokens", len(tokens), 1, self.context)
        self.check_vocabulary(tokens)

    def check_vocabulary(self, tokens: Sequence[int]) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocab):
            raise QuantUIError(
                f"A token lies outside the model's vocabulary of {self.vocab:,}. Use the model's own tokenizer."
            )


class Generation:
    def __init__(
        self,
        setup: Setup,
        prompt: list[int],
        settings: Sampling,
        *,
        notice: str = "",
        steering: Steering | None = None,
        continues_text: bool = False,
    ) -> None:
        """`settings` come from `Setup.sampling`."""
        assert settings.max_tokens
        self.sequence = list(prompt)
        self.token = -1
        """The last one drawn. An end token does not join the sequence."""
        self.finish_reason: FinishReason | None = None
        self.piece = ""
        """What the last token spelled, whether or not a stop string holds it back."""
        self._prompt_tokens, self._limit = len(prompt), min(settings.max_tokens, setup.context - len(prompt))
        self._setup, self._settings, self._steering = setup, settings, steering
        self._notice = f"{notice} {setup.notice}".strip()
        asked, config = steering or Steering(), setup.config
        self._ends = {*asked.stop_token_ids, *(() if asked.ignore_eos else setup.end_tokens)}
        if asked.min_tokens is not None:
            config = config.model_copy(update={"min_new_tokens": asked.min_tokens})
        ends = [token for token in self._ends if token < setup.vocab]
        self._sampler = Sampler(settings, Rules(config, ends, len(prompt), self._limit))
        self._pieces = TextStream(setup.tokenizer, continues=continues_text)
        self._stops = StopStrings([*settings.stop, *filter(None, config.stop_strings)], setup.special)
        self._text = ""
        self._first_seconds = self._later_seconds = 0.0

    def advance(self, logits: Logits, started: float) -> Reply:
        """Draw one token. `started` is when work on its logits began."""
        tokens = self.sequence[self._prompt_tokens :]
        step = len(tokens)
        token = self._sampler.draw(steered(logits, self._steering, tokens) if self._steering else logits, self.sequence)
        self.token = token
        if token in self._ends:
            self.finish_reason = "stop"
        else:
            self.sequence.append(token)
            tokens.append(token)
            self.finish_reason = "length" if step == self._limit - 1 else None
        self.piece = self._pieces.advance(tokens, last=self.finish_reason is not None)
        delta = self._stops.release(self.piece, token, last=self.finish_reason is not None)
        if self._stops.met:
            self.finish_reason = "stop"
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
            backend=self._setup.backend,
            tokens_per_second=step / self._later_seconds if step else 1 / self._first_seconds,
            time_to_first_token=self._first_seconds,
            prompt_tokens=self._prompt_tokens,
            notice=self._notice,
            sampling=self._settings,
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
