"""The windows that a result is scored on: from all over a source, and none that calibration saw."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice

import numpy as np
from numpy.typing import NDArray

from quantui.calibration.checks import all_seen, check_scoring, too_short_to_score
from quantui.calibration.encoder import Encoder, chunked
from quantui.calibration.notes import Notes
from quantui.calibration.picture_scoring import picture_windows
from quantui.calibration.rows import Document
from quantui.calibration.seen import Seen
from quantui.calibration.sources import TextSource
from quantui.calibration.text import CHUNK_CHARACTERS, held_out_text, read_chunks

Tokens = NDArray[np.int64]

_CHARACTERS_READ, _ROWS_READ = 16_000_000, 50_000
_CHARACTERS_TOKENIZED = 2_000_000
_CHARACTERS_PER_TOKEN = 32  # Several times what a token takes, so that the windows lie apart.
_LEAST_SHARE = 32  # tokens, from each file of a folder
_FEW_TOKENS = 128
_LEAST_STRIDE = 4


@dataclass(frozen=True)
class Selection:
    name: str
    windows: Tokens
    warnings: list[str]
    scored: NDArray[np.bool_] | None = None
    """Which tokens count, if not all: neither those of a picture nor padding."""


def builtin_windows(encoder: Encoder, name: str, count: int, length: int, seen: Seen) -> Selection:
    """Always at a whole stride, so that every result of a model is scored on the same windows."""
    unseen = _Unseen(seen)
    tokens = np.fromiter(encoder.stream([unseen.new_part(held_out_text())]), np.int64)
    warnings = unseen.warnings(name, len(tokens), length)
    return Selection(name, _spread(tokens, count, min(length, len(tokens)), least_stride=0), warnings)


def source_windows(encoder: Encoder, typed: str, count: int, length: int, seen: Seen) -> Selection:
    """Up to `count` windows. A text shorter than one window is taken whole."""
    source, notes, unseen = check_scoring(typed).source, Notes(), _Unseen(seen)
    name = source.name if source.kind == "hub" else source.path.name
    if found := picture_windows(encoder, source, count, length, seen, notes):
        return Selection(name, *found)
    parts, whole = _read(source, count * length, notes)
    texts = [_tokens(encoder, source, part, unseen, notes) for part in parts]
    total, remarks = sum(map(len, texts)), notes.sentences(source.name)
    warnings = remarks + unseen.warnings(source.name, total, length)
    if total < 2:
        raise too_short_to_score(source.name, remarks)
    if total < min(_FEW_TOKENS, count * length):
        warnings.append(f"{source.name} gives only {total} tokens, so its score is rough. Give a few thousand words.")

    length = min(length, total)
    if len(texts) == 1:
        windows = _spread(texts[0], count, length, _LEAST_STRIDE)
    else:
        windows = _shared(texts, min(count, total // length), length)
    return Selection(name if whole else f"the start of {name}", windows, warnings)


class _Unseen:
    """Passes on the text that calibration did not see, and counts the rest."""

    def __init__(self, seen: Seen) -> None:
        self._seen, self._characters, self._left_out = seen, 0, 0

    def is_new(self, text: str) -> bool:
        covered = self._seen.covers(text)
        self._characters += len(text)
        self._left_out += len(text) * covered
        return not covered

    def new_part(self, text: str) -> str:
        kept = self._seen.without(text)
        self._characters += len(text)
        self._left_out += len(text) - len(kept)
        return kept

    def warnings(self, name: str, tokens_left: int, length: int) -> list[str]:
        if not self._left_out:
            return []
        if tokens_left < min(length, _FEW_TOKENS):
            raise all_seen(name)
        share = max(0.01, self._left_out / self._characters)
        return [f"{share:.0%} of the text to score on, {name}, overlaps the calibration text and was not scored."]


def _read(source: TextSource, tokens: int, notes: Notes) -> tuple[list[list[Document]], bool]:
    """The documents of each part of the source, thinned out evenly if there are many, and whether it ended."""
    wanted = tokens * _CHARACTERS_PER_TOKEN
    parts: list[Iterator[Document]]
    if source.kind == "text":
        parts = [read_chunks(source.path, notes)]
    else:
        parts = source.parts(max(1, tokens // _LEAST_SHARE), notes)
    most = min(wanted, _CHARACTERS_READ) if source.needs_datasets else _CHARACTERS_READ
    tokenized = max(wanted, _CHARACTERS_TOKENIZED if source.kind == "text" else 0)
    taken, whole = [], True
    for part in parts:
        documents, size = [], 0
        pieces = chain.from_iterable(_pieces(document, notes) for document in part)
        for document in islice(pieces, _ROWS_READ // len(parts)):
            documents.append(document)
            size += len(document if isinstance(document, str) else document.dialogue)
            if size >= most / len(parts):
                break
        whole = whole and next(pieces, None) is None
        taken.append(documents[:: max(1, size * len(parts) // tokenized)])
    return taken, whole


def _pieces(document: Document, notes: Notes) -> Iterable[Document]:
    if not isinstance(document, str):
        notes.leave_out(picture.column for picture in document.pictures)
        document = document.without_pictures()
    return chunked(document) if isinstance(document, str) else [document]


def _tokens(encoder: Encoder, source: TextSource, documents: list[Document], unseen: _Unseen, notes: Notes) -> Tokens:
    def tokens() -> Iterator[Iterator[int]]:
        for is_text, run in groupby(documents, key=lambda document: isinstance(document, str)):
            if is_text:
                yield encoder.stream(map(new_part, map(str, run)))
                continue
            for chat in run:
                if not isinstance(chat, str) and unseen.is_new(chat.dialogue[:CHUNK_CHARACTERS]):
                    yield islice(encoder.whole_document(chat, notes), CHUNK_CHARACTERS)

    def new_part(text: str) -> str:
        return unseen.new_part(text if source.kind == "text" else text.rstrip("\n") + "\n\n")

    return np.fromiter(chain.from_iterable(tokens()), np.int64)


def _spread(tokens: Tokens, count: int, length: int, least_stride: int) -> Tokens:
    """Evenly spaced windows. A whole stride under `least_stride` would stop well short of the text's end."""
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    count = min(count, len(windows))
    stride = len(windows) // count
    return windows[np.arange(count) * stride if stride >= least_stride else np.arange(count) * len(windows) // count]


def _shared(texts: list[Tokens], count: int, length: int) -> Tokens:
    """An equal share of each text. What a short one lacks, the others make up."""
    pieces, wanted = [], count * length
    for place, tokens in enumerate(sorted(texts, key=len)):
        if share := min(len(tokens), wanted // (len(texts) - place)):
            sections = np.array_split(tokens, -(-share // length))
            sizes = map(len, np.array_split(np.arange(share), len(sections)))
            pieces += [section[:size] for section, size in zip(sections, sizes, strict=True)]
            wanted -= share
    # Whole windows go first, so that the short pieces do not shift them.
    return np.concatenate(sorted(pieces, key=lambda piece: len(piece) < length)).reshape(count, length)
