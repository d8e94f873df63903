"""Loading a model, and chatting with it."""

import logging
from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.source import fetch, inspect_source
from quantui.errors import QuantUIError
from quantui.families.architecture import architecture_of
from quantui.hardware.cpu import choose_threads
from quantui.progress import OnStep, ignore_steps
from quantui.recipe import require_range
from quantui.runtime import reply
from quantui.runtime.backends import choose_backend
from quantui.runtime.decoder import CachedDecoder, Decoder
from quantui.runtime.generation import Generation, generate_together
from quantui.runtime.opening import open_decoder
from quantui.runtime.reply import Messages, Reply, Sampling
from quantui.runtime.text import encode_prompt, stop_tokens

log = logging.getLogger(__name__)


class Model:
    """A model ready to chat, made by `load`. `context` is the most tokens that a prompt and its reply may total."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, backend: str, context: int) -> None:
        self.backend = backend
        self.context = context
        self._decoder = CachedDecoder(decoder)
        self._vocab = architecture_of(checkpoint.source).vocab
        self._tokenizer = checkpoint.tokenizer()
        self._stop_tokens = stop_tokens(checkpoint.folder, checkpoint.config, self._tokenizer)

    def stream(
        self,
        messages: Messages,
        *,
        max_tokens: int = reply.DEFAULT_MAX_TOKENS,
        temperature: float = reply.DEFAULT_TEMPERATURE,
        top_p: float = reply.DEFAULT_TOP_P,
        top_k: int = reply.DEFAULT_TOP_K,
        repetition_penalty: float = reply.DEFAULT_REPETITION_PENALTY,
        seed: int | None = None,
    ) -> Generator[Reply, None, None]:
        """The reply so far, after each token. Nothing is computed between items, so to stop, stop iterating."""
        settings = Sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        return self._generate(self._begin(messages, settings))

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
        generations = [self._begin(messages, Sampling(**settings)) for messages in conversations]
        return generate_together(self._decoder, generations, batch)

    def logits(self, tokens: Sequence[int]) -> Tensor:
        """The logits that chat would sample from after each token, as [len(tokens), vocabulary]."""
        ids = [int(token) for token in tokens]
        self._check_tokens(ids)
        return torch.from_numpy(self._decoder.logits(ids, outputs=len(ids)))

    def _check_tokens(self, tokens: list[int]) -> None:
        require_range("number of tokens", len(tokens), 1, self.context)
        if min(tokens) < 0 or max(tokens) >= self._vocab:
            raise QuantUIError(
                f"A token lies outside the model's vocabulary of {self._vocab:,}. Use the model's own tokenizer."
            )

    def _begin(self, messages: Messages, settings: Sampling) -> Generation:
        prompt, left_out = encode_prompt(self._tokenizer, messages, self.context, settings.max_tokens)
        self._check_tokens(prompt)
        notice = ""
        if left_out:
            notice = f"The chat outgrew the context of {self.context:,} tokens. Early messages left out: {left_out}."
            log.warning(notice)
        return Generation(prompt, settings, self.context, self._tokenizer, self._stop_tokens, self.backend, notice)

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
    require_range("context length", context, 2, reply.MAX_CONTEXT)
    threads = choose_threads(threads)
    choose_backend(backend)
    source = inspect_source(model, revision, trust_remote_code=trust_remote_code)
    context = min(context, architecture_of(source).max_positions)
    checkpoint = Checkpoint(source)  # Refuses an unreadable format before it is downloaded.
    fetch(source, on_step=on_step)
    chosen, decoder = open_decoder(checkpoint, backend, context, threads, on_step)
    return Model(checkpoint, decoder, chosen, context)
