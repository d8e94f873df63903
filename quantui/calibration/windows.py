"""Calibration sources, mixed into windows of equal length with no padding."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from quantui.calibration.builtin import builtin_documents, shuffled_tokens
from quantui.calibration.encoder import Encoder
from quantui.calibration.sources import Source, check_sources, parse_source
from quantui.calibration.text import read_chunks
from quantui.errors import QuantUIError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Windows:
    tokens: torch.Tensor
    """int64 [windows, length]. Too little text gives fewer windows, or a single shorter one."""
    warnings: list[str]


@dataclass
class _Supply:
    name: str
    tokens: Iterator[int]
    weight: int = 1
    taken: int = 0
    ran_out: bool = False


def calibration_windows(
    tokenizer: "PreTrainedTokenizerBase", sources: Sequence[str], samples: int, length: int, seed: int
) -> Windows:
    """The start of each source in equal shares or, with no source, a mix of the built-in text drawn by `seed`."""
    check_sources(sources)
    encoder = Encoder(tokenizer)
    # A model that always sees BOS first parks attention on it; without one, its activations are unlike those in use.
    opening = torch.tensor([encoder.opening], dtype=torch.int64)
    width = length - len(encoder.opening)
    if sources:
        supplies = [_Supply(source.name, _tokens(source, encoder)) for source in map(parse_source, sources)]
    else:
        rng = random.Random(seed)
        supplies = [
            _Supply(kind, shuffled_tokens(documents, encoder, width, rng), weight=len(documents))
            for kind, documents in builtin_documents().items()
        ]

    text = _mix(supplies, samples, width)
    if not len(text):
        raise QuantUIError("The model's tokenizer finds no tokens in the calibration text. Choose another source.")
    count, width = max(1, len(text) // width), min(width, len(text))
    tokens = torch.cat([opening.expand(count, -1), text[: count * width].view(count, width)], dim=1)

    warnings = _uneven_shares(supplies) if len(sources) > 1 else []
    if tokens.numel() < samples * length:
        warnings.append(_shortfall(tokens, samples * length, left_over=len(text) - count * width, builtin=not sources))
    if refusals := encoder.template_refusals:
        warnings.append(
            f"The model's chat template refused {len(refusals):,} of the calibration conversations ({refusals[0]}), "
            "so they were used as plain text."
        )
    return Windows(tokens, warnings)


def _tokens(source: Source, encoder: Encoder) -> Iterator[int]:
    if source.kind == "text":
        return encoder.stream(read_chunks(Path(source.name)))
    return chain.from_iterable(map(encoder.document, source.documents()))


def _mix(supplies: list[_Supply], samples: int, width: int) -> torch.Tensor:
    """Up to `samples * width` tokens, a window at a time from the supply that is furthest behind its share."""
    pieces, wanted = [], samples * width
    while wanted > 0 and (remaining := [supply for supply in supplies if not supply.ran_out]):
        supply = min(remaining, key=lambda supply: (supply.taken + width / 2) / supply.weight)
        piece = list(islice(supply.tokens, min(width, wanted)))
        supply.ran_out = len(piece) < min(width, wanted)
        supply.taken += len(piece)
        wanted -= len(piece)
        pieces.append(torch.tensor(piece, dtype=torch.int64))
    # Short pieces go last, to share windows without shifting the whole ones.
    return torch.cat(sorted(pieces, key=lambda piece: len(piece) < width))


def _uneven_shares(supplies: list[_Supply]) -> list[str]:
    largest = max(supply.taken for supply in supplies)
    warnings = []
    for supply in supplies:
        if not supply.taken:
            warnings.append(f"{supply.name} was not used. Ask for at least as many samples as there are sources.")
        elif supply.ran_out and supply.taken < largest:
            warnings.append(f"{supply.name} ran out after {supply.taken:,} tokens, so the sources are mixed unevenly.")
    return warnings


def _shortfall(tokens: torch.Tensor, asked: int, left_over: int, builtin: bool) -> str:
    count, length = tokens.shape
    rest = f"; the last {left_over:,} did not fill a window" if left_over else ""
    return (
        f"Calibration used {tokens.numel():,} tokens ({count:,} x {length:,}) of the {asked:,} asked for, because "
        f"{'the built-in text' if builtin else 'the text'} ran out{rest}. Give a longer file or a dataset for more."
    )
