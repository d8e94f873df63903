"""Calibration sources, mixed into windows of equal length with no padding."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from quantui.calibration.builtin import builtin_documents, shuffled_tokens
from quantui.calibration.encoder import Encoder
from quantui.calibration.sources import Source, check_sources, parse_source
from quantui.calibration.text import read_chunks
from quantui.calibration.usage import Use
from quantui.errors import QuantUIError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Windows:
    tokens: torch.Tensor
    """int64 [windows, length]. Too little text gives fewer windows, or a single shorter one."""
    warnings: list[str]
    used: list[Use]


@dataclass(eq=False)
class _Supply:
    name: str
    tokens: Iterator[int]
    weight: float = 1
    rows: int | None = None
    taken: int = 0
    ran_out: bool = False


def calibration_windows(
    tokenizer: "PreTrainedTokenizerBase", sources: Sequence[str], samples: int, length: int, seed: int
) -> Windows:
    """The start of each source in shares by weight or, with no source, a mix of the built-in text drawn by `seed`."""
    check_sources(sources)
    encoder = Encoder(tokenizer)
    # A model that always sees BOS first parks attention on it; without one, its activations are unlike those in use.
    opening = torch.tensor([encoder.opening], dtype=torch.int64)
    width = length - len(encoder.opening)
    parsed = [parse_source(source) for source in sources]
    if sources:
        supplies = [_supply(source, encoder) for source in parsed]
    else:
        rng = random.Random(seed)
        supplies = [
            _Supply(kind, shuffled_tokens(documents, encoder, width, rng), weight=len(documents))
            for kind, documents in builtin_documents().items()
        ]

    pieces = _mix(supplies, samples, width)
    text = torch.cat([piece for _, piece in pieces])
    if not len(text):
        raise QuantUIError("The model's tokenizer finds no tokens in the calibration text. Choose another source.")
    count, width = max(1, len(text) // width), min(width, len(text))
    tokens = torch.cat([opening.expand(count, -1), text[: count * width].view(count, width)], dim=1)

    warnings = _uneven_shares(supplies) if len(sources) > 1 else []
    warnings += [_left_out(source.name, files) for source in parsed if (files := source.left_out())]
    if tokens.numel() < samples * length:
        warnings.append(_shortfall(tokens, samples * length, left_over=len(text) - count * width, builtin=not sources))
    if refusals := encoder.template_refusals:
        warnings.append(
            f"The model's chat template refused {len(refusals):,} of the calibration conversations ({refusals[0]}), "
            "so they were used as plain text."
        )
    used = _uses(supplies, pieces, count * width, width, len(encoder.opening))
    return Windows(tokens, warnings, used if sources else [Use("the built-in text", None, tokens.numel())])


def _supply(source: Source, encoder: Encoder) -> _Supply:
    if source.kind == "text":
        return _Supply(source.name, encoder.stream(read_chunks(source.path)), source.weight)

    def tokens() -> Iterator[int]:
        for number, document in enumerate(source.documents(), start=1):
            supply.rows = number
            yield from encoder.document(document)

    supply = _Supply(source.name, tokens(), source.weight, rows=0)
    return supply


def _mix(supplies: list[_Supply], samples: int, width: int) -> list[tuple[_Supply, torch.Tensor]]:
    """Up to `samples * width` tokens, a window at a time from the supply that is furthest behind its share."""
    pieces, wanted = [], samples * width
    while wanted > 0 and (remaining := [supply for supply in supplies if not supply.ran_out]):
        supply = min(remaining, key=lambda supply: (supply.taken + width / 2) / supply.weight)
        piece = list(islice(supply.tokens, min(width, wanted)))
        supply.ran_out = len(piece) < min(width, wanted)
        supply.taken += len(piece)
        wanted -= len(piece)
        pieces.append((supply, torch.tensor(piece, dtype=torch.int64)))
    # Short pieces go last, to share windows without shifting the whole ones.
    return sorted(pieces, key=lambda piece: len(piece[1]) < width)


def _uses(
    supplies: list[_Supply], pieces: list[tuple[_Supply, torch.Tensor]], kept: int, width: int, opening: int
) -> list[Use]:
    """Of the first `kept` tokens. A window's BOS counts for the source that follows it."""
    tokens, start = Counter[_Supply](), 0
    for supply, piece in pieces:
        end = min(start + len(piece), kept)
        tokens[supply] += end - start + opening * (math.ceil(end / width) - math.ceil(start / width))
        start = end
    return [Use(supply.name, supply.rows, tokens[supply]) for supply in supplies]


def _left_out(folder: str, files: list[Path]) -> str:
    return (
        f"Calibration left out {len(files):,} of the files in {folder}, such as {files[0].name}: "
        "they are empty, of another split, or not text, Markdown, JSON, CSV or Parquet."
    )


def _uneven_shares(supplies: list[_Supply]) -> list[str]:
    largest = max(supply.taken / supply.weight for supply in supplies)
    warnings = []
    for supply in supplies:
        if not supply.taken:
            warnings.append(f"{supply.name} was not used. Ask for more samples, or raise its weight.")
        elif supply.ran_out and supply.taken / supply.weight < largest:
            warnings.append(f"{supply.name} ran out after {supply.taken:,} tokens, so the sources are mixed unevenly.")
    return warnings


def _shortfall(tokens: torch.Tensor, asked: int, left_over: int, builtin: bool) -> str:
    count, length = tokens.shape
    rest = f"; the last {left_over:,} did not fill a window" if left_over else ""
    return (
        f"Calibration used {tokens.numel():,} tokens ({count:,} x {length:,}) of the {asked:,} asked for, because "
        f"{'the built-in text' if builtin else 'the text'} ran out{rest}. Give a longer file or a dataset for more."
    )
