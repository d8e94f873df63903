"""Which text calibration saw, so that a score can leave it out."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import regex
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

# Words rather than tokens, so that the same text matches in another file, wrapping or chat template.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]{1,16}|\S", regex.V1
)
_RUN_WORDS = 13  # Unrelated texts hardly ever share so many in a row.
_MAGIC = b"QUANTUI-SEEN 1\n"
_HASH = np.dtype("<u8")


@dataclass(frozen=True, eq=False)
class Seen:
    """Hashes of every run of words, and of every line, since a short row holds no run."""

    hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, _HASH))

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Seen":
        return cls(np.unique(np.concatenate([np.empty(0, _HASH), *(_spans(text)[0] for text in texts)])))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Seen":
        """Of another version, or cut short, it knows nothing."""
        body = stored.removeprefix(_MAGIC)
        return cls(np.frombuffer(body, _HASH)) if body != stored and len(body) % _HASH.itemsize == 0 else cls()

    def to_bytes(self) -> bytes:
        return _MAGIC + self.hashes.tobytes()

    def covers(self, text: str) -> bool:
        """Whether most of the text was seen. Rows of one dataset may share a stock phrase and still be new."""
        if not len(self.hashes):
            return False
        hashes, spans = _spans(text)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        covered = np.zeros(spans.max(initial=0), bool)
        for start, end in spans[self.hashes[places] == hashes]:
            covered[start:end] = True
        return bool(covered.sum() * 2 > len(covered))


def _spans(text: str) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """The hash of each line and run, and the words that it starts and ends at."""
    words, spans = list[str](), []
    for line in text.splitlines():
        if found := _WORD.findall(line):
            spans.append((len(words), len(words) + len(found)))
            words += found
    spans += [(start, start + _RUN_WORDS) for start in range(len(words) - _RUN_WORDS + 1)]
    hashes = (xxh3_64_intdigest(" ".join(words[start:end]).encode()) for start, end in spans)
    return np.fromiter(hashes, _HASH, len(spans)), np.array(spans, np.int64).reshape(-1, 2)
