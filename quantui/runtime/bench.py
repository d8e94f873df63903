"""Measures speed as llama-bench does: random tokens, no sampling, and loading timed apart."""

import random
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.source import fetch, inspect_source
from quantui.errors import QuantUIError
from quantui.families.architecture import describe
from quantui.hardware.cpu import choose_threads
from quantui.recipe import require_range
from quantui.runtime.backends import choose_backend
from quantui.runtime.decoder import CachedDecoder
from quantui.runtime.model import open_decoder
from quantui.runtime.reply import MAX_CONTEXT


@dataclass(frozen=True)
class BenchResult:
    backend: str
    threads: int
    load_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def bench(
    model: str | Path,
    *,
    prompt_tokens: int = 512,
    new_tokens: int = 128,
    depth: int = 0,
    backend: str = "auto",
    threads: int | None = None,
) -> BenchResult:
    """Time a prompt, then decoding one token at a time. Each starts with `depth` tokens in the cache."""
    require_range("number of prompt tokens", prompt_tokens, 1, MAX_CONTEXT)
    require_range("number of new tokens", new_tokens, 1, MAX_CONTEXT)
    require_range("depth", depth, 0, MAX_CONTEXT)
    threads = choose_threads(threads)
    choose_backend(backend)
    source = inspect_source(model)
    architecture = describe(source.config)
    context = depth + max(prompt_tokens, new_tokens)
    if context > architecture.max_positions:
        raise QuantUIError(
            f"The test needs a context of {context:,} tokens, and the model has {architecture.max_positions:,}. "
            "Lower the depth or the number of tokens."
        )
    folder = fetch(source)

    started = perf_counter()
    backend, loaded = open_decoder(Checkpoint.open(folder), backend, context, threads)
    load_seconds = perf_counter() - started

    decoder = CachedDecoder(loaded)
    tokens = random.Random(0).choices(range(architecture.vocab), k=context)
    decoder.logits(tokens[: max(depth, 1)])  # Also the warm-up.

    def rate(count: int, step: int) -> float:
        started = perf_counter()
        for end in range(depth + step, depth + count + 1, step):
            decoder.logits(tokens[:end])
        return count / (perf_counter() - started)

    decode = rate(new_tokens, step=1)
    tokens[depth] = (tokens[depth] + 1) % architecture.vocab  # So that none of the prompt is found in the cache.
    return BenchResult(backend, threads, load_seconds, rate(prompt_tokens, step=prompt_tokens), decode)
