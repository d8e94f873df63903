"""Measures speed as llama-bench does: random tokens, no sampling, and loading timed apart."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from quantui.backends.decoder import Decoder, Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.opening import open_decoder
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError, require_range
from quantui.engine.reply import MAX_BATCH, MAX_CONTEXT
from quantui.formats.reader import Checkpoint
from quantui.hardware.cpu import choose_threads
from quantui.models.registry import running_spec
from quantui.sources.source import fetch, inspect_source


@dataclass(frozen=True)
class BenchResult:
    backend: str
    threads: int
    batch: int
    load_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    """Of all the sequences together."""


def bench(
    model: str | Path,
    *,
    prompt_tokens: int = 512,
    new_tokens: int = 128,
    depth: int = 0,
    batch: int = 1,
    backend: str = "auto",
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> BenchResult:
    """Time a prompt, then decoding `batch` sequences a token at a time. Each starts after `depth` cached tokens."""
    require_range("number of prompt tokens", prompt_tokens, 1, MAX_CONTEXT)
    require_range("number of new tokens", new_tokens, 1, MAX_CONTEXT)
    require_range("depth", depth, 0, MAX_CONTEXT)
    require_range("batch size", batch, 1, MAX_BATCH)
    threads = choose_threads(threads)
    choose_backend(backend)
    source = inspect_source(model, trust_remote_code=trust_remote_code)
    checkpoint = Checkpoint(source)  # Refuses an unreadable format before it is downloaded.
    spec = running_spec(source)
    context = depth + max(prompt_tokens, new_tokens)
    if context > spec.max_positions:
        raise QuantUIError(
            f"The test needs a context of {context:,} tokens, and the model has {spec.max_positions:,}. "
            "Lower the depth or the number of tokens."
        )
    fetch(source)

    started = perf_counter()
    backend, loaded = open_decoder(checkpoint, backend, context, threads)
    load_seconds = perf_counter() - started

    timer = Timer(loaded, spec.vocab, depth)
    decode = timer.decode_rate(new_tokens, batch)
    return BenchResult(backend, threads, batch, load_seconds, timer.prompt_rate(prompt_tokens), decode)


class Timer:
    """Tokens a second, after `depth` random tokens that stay in the cache from one test to the next."""

    def __init__(self, decoder: Decoder, vocab: int, depth: int) -> None:
        self._decoder, self._vocab, self._depth = decoder, vocab, depth
        self._random = random.Random(0)
        self._filled: set[int] = set()

    def prompt_rate(self, tokens: int) -> float:
        return self._rate(1, tokens, PROMPT_CHUNK)

    def decode_rate(self, tokens: int, batch: int = 1) -> float:
        return self._rate(batch, tokens, 1)

    def _rate(self, batch: int, tokens: int, chunk: int) -> float:
        for slot in set(range(batch)) - self._filled:
            self._run([slot], 0, max(self._depth, 1), PROMPT_CHUNK)  # Also the warm-up.
            self._filled.add(slot)
        started = perf_counter()
        self._run(range(batch), self._depth, self._depth + tokens, chunk)
        return batch * tokens / (perf_counter() - started)

    def _run(self, slots: Sequence[int], start: int, end: int, chunk: int) -> None:
        for position in range(start, end, chunk):
            count = min(chunk, end - position)
            outputs = int(chunk == 1 or position + count == end)
            steps = [Step(slot, position, self._random.choices(range(self._vocab), k=count), outputs) for slot in slots]
            self._decoder.forward(steps)
