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
from quantui.families.architecture import describe
from quantui.hardware.cpu import choose_threads
from quantui.progress import OnStep, ignore_steps
from quantui.recipe import require_range
from quantui.runtime import reply
from quantui.runtime.backends import choose_backend, list_backends
from quantui.runtime.decoder import CachedDecoder, Decoder
from quantui.runtime.native import NativeDecoder, native_obstacle
from quantui.runtime.reference import TorchDecoder
from quantui.runtime.reply import FinishReason, Messages, Reply, Sampling
from quantui.runtime.sampler import Sampler
from quantui.runtime.text import TextStream, encode_prompt, stop_tokens

log = logging.getLogger(__name__)


class Model:
    """A model ready to chat, made by `load`. `context` is the most tokens that a prompt and its reply may total."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, backend: str, context: int) -> None:
        self.backend = backend
        self.context = context
        self._decoder = CachedDecoder(decoder)
        self._vocab = describe(checkpoint.config).vocab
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
        prompt, left_out = encode_prompt(self._tokenizer, messages, self.context, max_tokens)
        self._check_tokens(prompt)
        notice = ""
        if left_out:
            notice = f"The chat outgrew the context of {self.context:,} tokens. Early messages left out: {left_out}."
            log.warning(notice)
        return self._generate(prompt, settings, notice)

    def chat(self, messages: Messages, **settings: Any) -> Reply:
        """The whole reply. Takes the settings of `stream`."""
        return deque(self.stream(messages, **settings), maxlen=1)[0]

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

    def _generate(self, prompt: list[int], settings: Sampling, notice: str) -> Generator[Reply, None, None]:
        sampler, pieces = Sampler(settings), TextStream(self._tokenizer)
        limit = min(settings.max_tokens, self.context - len(prompt))
        sequence, text = list(prompt), ""
        first_seconds = later_seconds = 0.0
        for step in range(limit):
            started = perf_counter()
            token = sampler.draw(self._decoder.logits(sequence)[0], sequence)
            finish: FinishReason | None = "length" if step == limit - 1 else None
            if token in self._stop_tokens:
                finish = "stop"
            else:
                sequence.append(token)
            tokens = sequence[len(prompt) :]
            delta = pieces.advance(tokens, last=finish is not None)
            text += delta
            if step:
                later_seconds += perf_counter() - started
            else:
                first_seconds = perf_counter() - started
            yield Reply(
                text=text,
                delta=delta,
                tokens=tokens,
                finish_reason=finish,
                backend=self.backend,
                tokens_per_second=step / later_seconds if step else 1 / first_seconds,
                time_to_first_token=first_seconds,
                prompt_tokens=len(prompt),
                notice=notice,
            )
            if finish:
                return


def load(
    model: str | Path,
    *,
    backend: str = "auto",
    context: int = reply.DEFAULT_CONTEXT,
    threads: int | None = None,
    revision: str | None = None,
    on_step: OnStep = ignore_steps,
) -> Model:
    """Load a quantized model or a float original, from a folder or the Hub. `context` is capped at the model's own."""
    require_range("context length", context, 2, reply.MAX_CONTEXT)
    threads = choose_threads(threads)
    choose_backend(backend)
    source = inspect_source(model, revision)
    context = min(context, describe(source.config).max_positions)
    checkpoint = Checkpoint.open(fetch(source, on_step=on_step))
    chosen, decoder = open_decoder(checkpoint, backend, context, threads, on_step)
    return Model(checkpoint, decoder, chosen, context)


def open_decoder(
    checkpoint: Checkpoint, backend: str, context: int, threads: int, on_step: OnStep = ignore_steps
) -> tuple[str, Decoder]:
    """The backend that will run this model, and its decoder."""
    chosen = choose_backend(backend)
    if chosen != "torch":
        obstacle = native_obstacle(checkpoint.model_config())
        if not obstacle:
            return chosen, NativeDecoder(checkpoint, chosen, context, threads, on_step)
        if backend != "auto":
            raise QuantUIError(f"The {chosen} backend cannot run this model. {obstacle} Choose auto or torch.")
        log.warning("Using the slow torch backend. %s", obstacle)
    elif backend == "auto":
        log.warning("Using the slow torch backend. %s", list_backends()[-2].reason)
    return "torch", TorchDecoder(checkpoint, threads, on_step)
