"""Calibration sources, mixed into windows of equal length with no padding."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, islice
from typing import TYPE_CHECKING

import torch

from quantui.calibration.builtin import draw, first_draw
from quantui.calibration.checks import too_little_to_calibrate
from quantui.calibration.conversations import Conversation
from quantui.calibration.encoder import Encoder
from quantui.calibration.notes import Notes
from quantui.calibration.rows import Document
from quantui.calibration.seen import Seen
from quantui.calibration.sources import TextSource, check_sources
from quantui.calibration.text import read_chunks
from quantui.calibration.usage import SourceUsage
from quantui.core.front_end import remedy
from quantui.models.picture_table import PictureTable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LEAST_TOKENS = 32
_MOST_BARREN = 100  # Rows in a row that give no token, as pictures do that the model cannot be shown.
_TOKENS_DECODED = 65_536
_TEMPLATE_DATE = datetime(2025, 6, 12)  # With today's, a job would have other tokens tomorrow, and could not resume.


@dataclass(frozen=True)
class Windows:
    tokens: torch.Tensor
    """int64 [windows, length]. Too little text gives fewer windows, or a single shorter one."""
    warnings: list[str]
    used: list[SourceUsage]
    seen: Seen = field(default_factory=Seen)


@dataclass(eq=False)
class _TokenStream:
    name: str
    tokens: Iterator[int]
    weight: float = 1
    rows: int | None = None
    taken: int = 0
    ran_out: bool = False
    notes: Notes = field(default_factory=Notes)
    dialogues: list[str] = field(default_factory=list)


def calibration_windows(
    tokenizer: "PreTrainedTokenizerBase",
    sources: Sequence[str],
    samples: int,
    length: int,
    seed: int,
    *,
    as_earlier: bool = False,
    pictures: PictureTable | None = None,
) -> Windows:
    """The start of each source in shares by weight or, with no source, a mix of the built-in text drawn by `seed`.

    `as_earlier` is for resuming a job of an earlier version: with the built-in text as it was, and today's date.
    With `pictures`, a picture's tokens are the negative numbers that it gives them.
    """
    parsed = [checked.source for checked in check_sources(sources)]
    encoder = Encoder(tokenizer, None if as_earlier else _TEMPLATE_DATE, pictures)
    # A model that always sees BOS first parks attention on it; without one, its activations are unlike those in use.
    opening = torch.tensor([encoder.opening], dtype=torch.int64)
    width = length - len(encoder.opening)
    if sources:
        streams = [_token_stream(source, encoder, samples, width) for source in parsed]
    else:
        kinds = (first_draw if as_earlier else draw)(encoder, width, seed)
        streams = [_TokenStream(kind, tokens, weight) for kind, (tokens, weight) in kinds.items()]

    pieces = _mix(streams, samples, width)
    text = torch.cat([piece for _, piece in pieces])
    remarks = [sentence for stream in streams for sentence in stream.notes.sentences(stream.name)]
    if len(text) < min(_LEAST_TOKENS, samples * width):
        raise too_little_to_calibrate(parsed, f"{len(text):,} tokens", remarks)
    count, width = max(1, len(text) // width), min(width, len(text))
    tokens = torch.cat([opening.expand(count, -1), text[: count * width].view(count, width)], dim=1)

    warnings = (_uneven_shares(streams) if len(sources) > 1 else []) + remarks
    if tokens.numel() < samples * length:
        warnings.append(_shortfall(tokens, samples * length, left_over=len(text) - count * width, builtin=not sources))
    used = _uses(streams, pieces, count * width, width, len(encoder.opening))
    shown = pictures.digests(tokens) if pictures else []
    seen = Seen.of(chain(_texts_seen(tokenizer, streams, pieces, count * width), shown))
    return Windows(
        tokens, warnings, used if sources else [SourceUsage("the built-in text", None, tokens.numel())], seen
    )


def _token_stream(source: TextSource, encoder: Encoder, samples: int, width: int) -> _TokenStream:
    notes = Notes()
    if source.kind == "text":
        return _TokenStream(source.name, encoder.stream(read_chunks(source.path, notes)), source.weight, notes=notes)

    def tokens(documents: Iterator[Document]) -> Iterator[int]:
        barren = 0
        for document in documents:
            stream.rows = (stream.rows or 0) + 1
            if isinstance(document, Conversation):
                stream.dialogues.append(document.dialogue)
            own = encoder.document(document, notes)
            barren = 0 if (first := list(islice(own, 1))) else barren + 1
            yield from chain(first, own)
            if barren == _MOST_BARREN:
                return

    parts = deque(map(tokens, source.parts(samples, notes)))
    stream = _TokenStream(source.name, _in_turns(parts, width), source.weight, rows=0, notes=notes)
    return stream


def _in_turns(parts: deque[Iterator[int]], width: int) -> Iterator[int]:
    """A window from each, so that a folder's first file does not crowd out the rest."""
    while parts:
        part = parts.popleft()
        piece = list(islice(part, width))
        if len(piece) == width:
            parts.append(part)
        yield from piece


def _texts_seen(
    tokenizer: "PreTrainedTokenizerBase",
    streams: list[_TokenStream],
    pieces: list[tuple[_TokenStream, torch.Tensor]],
    kept: int,
) -> Iterator[str]:
    given = {stream: [torch.empty(0, dtype=torch.int64)] for stream in streams}
    for stream, piece in pieces:
        given[stream].append(piece[: max(0, kept)])
        kept -= len(piece)
    for stream, tokens in given.items():
        for stretch in torch.cat(tokens).split(_TOKENS_DECODED):
            yield str(tokenizer.decode(stretch[stretch >= 0].tolist(), clean_up_tokenization_spaces=False))
        # A template may put its own words on a short message's line.
        yield from (dialogue[:_TOKENS_DECODED] for dialogue in stream.dialogues)


def _mix(streams: list[_TokenStream], samples: int, width: int) -> list[tuple[_TokenStream, torch.Tensor]]:
    """Up to `samples * width` tokens, a window at a time from the stream that is furthest behind its share."""
    pieces, wanted = [], samples * width
    while wanted > 0 and (remaining := [stream for stream in streams if not stream.ran_out]):
        stream = min(remaining, key=lambda stream: (stream.taken + width / 2) / stream.weight)
        piece = list(islice(stream.tokens, min(width, wanted)))
        stream.ran_out = len(piece) < min(width, wanted)
        stream.taken += len(piece)
        wanted -= len(piece)
        pieces.append((stream, torch.tensor(piece, dtype=torch.int64)))
    # Short pieces go last, to share windows without shifting the whole ones.
    return sorted(pieces, key=lambda piece: len(piece[1]) < width)


def _uses(
    streams: list[_TokenStream], pieces: list[tuple[_TokenStream, torch.Tensor]], kept: int, width: int, opening: int
) -> list[SourceUsage]:
    """Of the first `kept` tokens. A window's BOS counts for the source that follows it."""
    tokens, start = Counter[_TokenStream](), 0
    for stream, piece in pieces:
        end = min(start + len(piece), kept)
        tokens[stream] += end - start + opening * (math.ceil(end / width) - math.ceil(start / width))
        start = end
    return [SourceUsage(stream.name, stream.rows, tokens[stream]) for stream in streams]


def _uneven_shares(streams: list[_TokenStream]) -> list[str]:
    largest = max(stream.taken / stream.weight for stream in streams)
    warnings = []
    for stream in streams:
        if not stream.taken:
            more = remedy(command="Ask for more samples, or raise its weight.", page="Ask for more samples.")
            warnings.append(f"{stream.name} was not used. {more}")
        elif stream.ran_out and stream.taken / stream.weight < largest:
            warnings.append(f"{stream.name} ran out after {stream.taken:,} tokens, so the sources are mixed unevenly.")
    return warnings


def _shortfall(tokens: torch.Tensor, asked: int, left_over: int, builtin: bool) -> str:
    count, length = tokens.shape
    rest = f"; the last {left_over:,} did not fill a window" if left_over else ""
    return (
        f"Calibration used {tokens.numel():,} tokens ({count:,} x {length:,}) of the {asked:,} asked for, because "
        f"{'the built-in text' if builtin else 'the text'} ran out{rest}. Give more text."
    )
