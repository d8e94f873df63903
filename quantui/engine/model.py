"""A model in this process, for Python and the CLI."""

import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantui.backends.decoder import Decoder, Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError, require_range
from quantui.core.picture_parts import with_local_pictures
from quantui.core.progress import OnProgress, Progress
from quantui.engine import reply, sequence
from quantui.engine.opening import Running, open_model
from quantui.engine.processor import Processor
from quantui.engine.reply import Messages, Reply, Sampling, TokenScore
from quantui.engine.request import CompletionOutput, ReplyBuilder, Request, request_of, review_request
from quantui.engine.scheduler import Scheduler
from quantui.engine.sequence import sequences_of
from quantui.engine.speculation import Speculator
from quantui.engine.template_override import read_template
from quantui.models.picture_tokens import PictureToken, passes
from quantui.sources.source import inspect_source

_Output = tuple[int, CompletionOutput]
"""With the id of its request."""


class Model:
    """A model ready to chat, made by `load`. `context` is the most tokens that a prompt and its reply may total."""

    def __init__(self, processor: Processor, decoder: Decoder, speculator: Speculator | None = None) -> None:
        self.backend, self.context, self.general_path = processor.backend, processor.context, processor.general_path
        self._processor, self._decoder = processor, decoder
        self._scheduler, self._lock = Scheduler(decoder, 1, speculator, PROMPT_CHUNK), threading.Lock()
        self._scheduled: list[sequence.Sequence] = []

    @property
    def sampling(self) -> Sampling:
        """The settings of a reply that gives none: the model's own, and for the rest QuantUI's."""
        return Sampling().filled({**reply.CHAT_DEFAULTS, **self._processor.config.sampling})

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
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        reasoning: bool | str | None = None,
        reasoning_budget: int | None = None,
    ) -> Generator[Reply, None, None]:
        """The reply so far, after each token. Nothing is computed between items, so to stop, stop iterating."""
        request = request_of(
            with_local_pictures(messages),
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            json_schema=json_schema,
            regex=regex,
            grammar=grammar,
            reasoning=reasoning,
            reasoning_budget=reasoning_budget,
            stop=stop,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        accepted, sequences = sequences_of(self._processor, 0, request)
        return self._stream(ReplyBuilder(accepted), sequences)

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
        requests = [request_of(with_local_pictures(messages), **settings) for messages in conversations]
        return [reply for _, reply in sorted(self.replies(requests, batch), key=itemgetter(0))]

    def replies(
        self, requests: Sequence[Request], batch: int = reply.DEFAULT_BATCH
    ) -> Generator[tuple[int, Reply], None, None]:
        """Each request's number and whole reply, as it finishes."""
        prepared = [sequences_of(self._processor, number, request) for number, request in enumerate(requests)]
        builders = [ReplyBuilder(accepted) for accepted, _ in prepared]
        with closing(self._finish([sequences[0] for _, sequences in prepared], batch)) as outputs:
            for number, output in outputs:
                if (whole := builders[number].add(output)).finish_reason:
                    yield number, whole

    def logits(self, tokens: Sequence[int]) -> Tensor:
        """The logits that chat would sample from after each token, as [len(tokens), vocabulary]."""
        ids = [token if isinstance(token, PictureToken) else int(token) for token in tokens]
        self._processor.check_tokens(ids)
        size = len(ids) if self._processor.spans_rope_change(len(ids)) else PROMPT_CHUNK
        chunks = ((position, ids[position:end]) for position, end in passes(ids, 0, size))
        with self._lock:
            self._switch_to([], slots=0)  # The scheduler must not reuse the cache that this overwrites.
            rows = [self._decoder.forward([Step(0, position, chunk, len(chunk))]) for position, chunk in chunks]
        return torch.from_numpy(np.concatenate(rows))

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
        request = review_request(with_local_pictures(messages), tokens, max_tokens, chat_template_kwargs)
        [(_, output)] = self._finish(sequences_of(self._processor, 0, request)[1], slots=2)
        return output.scores

    def _stream(self, builder: ReplyBuilder, sequences: list[sequence.Sequence]) -> Generator[Reply, None, None]:
        while not sequences[0].finished:
            with self._lock:  # Only for a pass, so that streams can take turns and may be left unfinished.
                self._switch_to(sequences, slots=1)
                outputs = self._step()
            for _, output in outputs:
                yield builder.add(output)

    def _finish(self, sequences: list[sequence.Sequence], slots: int) -> Generator[_Output, None, None]:
        with self._lock:
            try:
                self._switch_to(sequences, slots)
                while self._scheduler.busy:
                    yield from self._step()
            finally:
                self._switch_to([], slots=1)

    def _switch_to(self, sequences: list[sequence.Sequence], slots: int) -> None:
        """They preempt any others, which recompute what their cache has lost when they go on."""
        if sequences is not self._scheduled:
            self._scheduler.abort(*(each.request_id for each in self._scheduled))
            self._scheduler.resize(slots)
            self._scheduled = sequences
            self._scheduler.add(sequences)

    def _step(self) -> list[_Output]:
        outputs = []
        for request_id, event in self._scheduler.step():
            if isinstance(event, Exception):
                raise event
            assert isinstance(event, CompletionOutput)
            outputs.append((request_id, event))
        return outputs


def load(
    model: str | Path,
    *,
    backend: str = "auto",
    context: int = reply.DEFAULT_CONTEXT,
    kv_bits: int = 16,
    speculation: bool = True,
    draft: str | Path | None = None,
    chat_template: str | Path | None = None,
    threads: int | None = None,
    revision: str | None = None,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
    on_progress: OnProgress | None = None,
) -> Model:
    """Load a quantized or float model, from a folder, a GGUF file or the Hub. `context` is capped at its own."""

    def on_step(done: int, total: int) -> None:
        if on_progress:
            on_progress(Progress("Loading", done, total, "steps", done / max(total, 1), None))

    choose_backend(backend)  # Before the Hub is asked.
    reply.check_kv_bits(kv_bits)
    reply.check_drafting(speculation, draft)
    template = None if chat_template is None else read_template(chat_template)
    source = inspect_source(model, revision, trust_remote_code=trust_remote_code, base=base)
    draft_source = None if draft is None else inspect_source(draft, trust_remote_code=trust_remote_code)
    settings = Running(backend, context, threads, kv_bits, speculation, draft_source, chat_template=template)
    return Model(*open_model(source, settings, on_step, on_step))
