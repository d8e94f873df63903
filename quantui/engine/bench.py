"""Measures speed as llama-bench does: random tokens, no sampling, no guesses, and loading timed apart."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean
from time import perf_counter

from quantui.backends.decoder import Decoder, Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.opening import open_decoder
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError, require_range
from quantui.engine.model import Model
from quantui.engine.opening import Running, open_model
from quantui.engine.reply import MAX_BATCH, MAX_CONTEXT, Reply, check_kv_bits
from quantui.formats.reader import Checkpoint
from quantui.hardware.cpu import choose_threads
from quantui.models.registry import running_spec
from quantui.sources.source import Source, fetch, inspect_source

_CHATS = (
    "Explain how a bicycle stays upright.",
    "Tell a story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What should I see in three days in Lisbon?",
)
_CHAT_PROMPT_ROOM = 256


@dataclass(frozen=True)
class DraftResult:
    """The same replies, with the draft model's guesses and with none."""

    tokens_per_second: float
    plain_tokens_per_second: float
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class BenchResult:
    backend: str
    general_path: str
    threads: int
    batch: int
    load_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    """Of all the sequences together."""
    draft: DraftResult | None


def bench(
    model: str | Path,
    *,
    base: str | Path | None = None,
    prompt_tokens: int = 512,
    new_tokens: int = 128,
    depth: int = 0,
    batch: int = 1,
    backend: str = "auto",
    kv_bits: int = 16,
    draft: str | Path | None = None,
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
    check_kv_bits(kv_bits)
    source = inspect_source(model, trust_remote_code=trust_remote_code, base=base)
    checkpoint = Checkpoint(source)  # Refuses an unreadable format before it is downloaded.
    spec = running_spec(source)
    context = depth + max(prompt_tokens, new_tokens)
    if context > spec.max_positions:
        raise QuantUIError(
            f"The test needs a context of {context:,} tokens, and the model has {spec.max_positions:,}. "
            "Lower the depth or the number of tokens."
        )
    drafting = None
    if draft is not None:
        small = inspect_source(draft, trust_remote_code=trust_remote_code)
        # Lookup would gain from a reply that repeats itself, which says nothing of the draft model.
        running = Running(backend, _CHAT_PROMPT_ROOM + new_tokens, threads, kv_bits, draft=small, looks_up=False)
        drafting = _time_draft(source, running, new_tokens)
    fetch(source)

    started = perf_counter()
    backend, loaded = open_decoder(checkpoint, backend, context, threads, cache_bits=kv_bits)
    load_seconds = perf_counter() - started

    timer = Timer(loaded, spec.vocab, depth)
    decode = timer.decode_rate(new_tokens, batch)
    prefill = timer.prompt_rate(prompt_tokens)
    return BenchResult(backend, loaded.general_path, threads, batch, load_seconds, prefill, decode, drafting)


def _time_draft(source: Source, running: Running, tokens: int) -> DraftResult:
    """Random tokens cannot be guessed, so this answers some questions, which share the `tokens`."""
    processor, decoder, speculator = open_model(source, running)
    plain, drafted = list[Reply](), list[Reply]()
    for chat in _CHATS:
        for replies, guesses in ((plain, None), (drafted, speculator)):
            model = Model(processor, decoder, guesses)
            replies.append(model.chat(chat, max_tokens=max(2, tokens // len(_CHATS)), seed=0))

    def rate(replies: list[Reply]) -> float:
        return harmonic_mean([each.tokens_per_second for each in replies], [len(each.tokens) + 1 for each in replies])

    checked, right = sum(each.drafted_tokens for each in drafted), sum(each.accepted_tokens for each in drafted)
    return DraftResult(rate(drafted), rate(plain), checked, right)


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
