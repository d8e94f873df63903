"""Loading a model, and chatting with it."""

import logging
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from quantui.backends.decoder import CachedDecoder, Decoder
from quantui.backends.opening import open_decoder
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError, require_range
from quantui.core.progress import OnStep, ignore_steps
from quantui.engine import reply
from quantui.engine.generation import Generation, Setup, generate_together
from quantui.engine.reply import Messages, Reply, Sampling, TokenScore
from quantui.engine.scoring import GivenTokens
from quantui.engine.text import checked_turns, encode_prompt
from quantui.formats.reader import Checkpoint
from quantui.hardware.cpu import choose_threads
from quantui.models.spec import model_spec
from quantui.sources.chat_template import Chat
from quantui.sources.source import fetch, inspect_source

log = logging.getLogger(__name__)


class Model:
    """A model ready to chat, made by `load`. `context` is the most tokens that a prompt and its reply may total."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, backend: str, context: int) -> None:
        self.backend = backend
        self.context = context
        self._decoder = CachedDecoder(decoder)
        self._setup = Setup(checkpoint, backend, context)

    @property
    def sampling(self) -> Sampling:
        """The settings of a reply that gives none: the model's own, and for the rest QuantUI's."""
        return self._setup.sampling(Sampling(), reply.CHAT_DEFAULTS)

    def stream(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Reply, None, None]:
        """The reply so far, after each token. Nothing is computed between items, so to stop, stop iterating."""
        generation = self._begin(
            messages,
            chat_template_kwargs,
            stop,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        return self._generate(generation)

    def chat(self, messages: Messages, **settings: Any) -> Reply:
        """The whole reply. Takes the settings of `stream`."""
        return deque(self.stream(messages, **settings), maxlen=1)[0]

    def chat_many(
        self, conversations: Sequence[Messages], *, batch: int = reply.DEFAULT_BATCH, **settings: Any
    ) -> list[Reply]:
        """The reply that `chat` would give to each, in less time. Up to `batch` run at once, each with a cache."""
        require_range("batch size", batch, 1, reply.MAX_BATCH)
        if isinstance(conversations, str):
            raise QuantUIError("chat_many takes a list of prompts or conversations. Use chat for a single one.")
        generations = [self._begin(messages, **settings) for messages in conversations]
        return generate_together(self._decoder, generations, batch)

    def logits(self, tokens: Sequence[int]) -> Tensor:
        """The logits that chat would sample from after each token, as [len(tokens), vocabulary]."""
        ids = [int(token) for token in tokens]
        self._setup.check_tokens(ids)
        return torch.from_numpy(self._decoder.logits(ids, outputs=len(ids)))

    def review(
        self,
        messages: Messages,
        tokens: list[int],
        max_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[TokenScore]:
        """How likely this model finds each token of a reply that was drawn with `max_tokens`, and its own choice."""
        if not tokens:
            return []
        prompt, _ = self._prompt(messages, chat_template_kwargs, max_tokens)
        self._setup.check_tokens([*prompt, *tokens])
        scores = GivenTokens(self._setup, tokens, top=1)
        self._decoder.visit([*prompt, *tokens[:-1]], len(tokens), scores.add)
        return scores.scores

    def _prompt(
        self, messages: Messages, keywords: Mapping[str, Any] | None, max_tokens: int | None
    ) -> tuple[list[int], int]:
        if keywords is not None and not isinstance(keywords, Mapping):
            raise QuantUIError(
                f"chat_template_kwargs cannot be {keywords!r:.80}. Give the template's variables by their names."
            )
        chat = Chat(checked_turns(messages), keywords=keywords or {})
        longest = max_tokens or self.sampling.max_tokens or self.context
        return encode_prompt(self._setup.template, chat, self.context, longest)

    def _begin(
        self, messages: Messages, chat_template_kwargs: Mapping[str, Any] | None = None, stop: Any = None, **asked: Any
    ) -> Generation:
        stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
        settings = self._setup.sampling(Sampling(stop=stops, **asked), reply.CHAT_DEFAULTS)
        prompt, left_out = self._prompt(messages, chat_template_kwargs, settings.max_tokens)
        self._setup.check_tokens(prompt)
        notice = ""
        if left_out:
            notice = f"The chat outgrew the context of {self.context:,} tokens. Early messages left out: {left_out}."
            log.warning(notice)
        return Generation(self._setup, prompt, settings, notice=notice)

    def _generate(self, generation: Generation) -> Generator[Reply, None, None]:
        while not generation.finish_reason:
            started = perf_counter()
            yield generation.advance(self._decoder.logits(generation.sequence)[0], started)


def load(
    model: str | Path,
    *,
    backend: str = "auto",
    context: int = reply.DEFAULT_CONTEXT,
    threads: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    on_step: OnStep = ignore_steps,
) -> Model:
    """Load a quantized model or a float original, from a folder or the Hub. `context` is capped at the model's own."""
    return Model(*open_model(model, backend, context, threads, revision, trust_remote_code, on_step))


def open_model(
    model: str | Path,
    backend: str,
    context: int,
    threads: int | None,
    revision: str | None,
    trust_remote_code: bool,
    on_step: OnStep,
) -> tuple[Checkpoint, Decoder, str, int]:
    """The checkpoint and its decoder, with the backend and the context that it got."""
    require_range("context length", context, 2, reply.MAX_CONTEXT)
    threads = choose_threads(threads)
    choose_backend(backend)
    source = inspect_source(model, revision, trust_remote_code=trust_remote_code)
    context = min(context, model_spec(source).max_positions)
    checkpoint = Checkpoint(source)  # Refuses an unreadable format before it is downloaded.
    fetch(source, on_step=on_step)
    chosen, decoder = open_decoder(checkpoint, backend, context, threads, on_step)
    return checkpoint, decoder, chosen, context
