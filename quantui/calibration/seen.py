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
_STRETCH = regex.compile(r"(?:.{20}[^\n]{0,200}\n|.{20,220}\s|.{1,220})\s*", regex.DOTALL)
_RUN_WORDS = 13  # Unrelated texts hardly ever share so many in a row.
_LINE_WORDS = 5  # Inside a text, a shorter line such as `return 0;` matches by chance.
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
        return bool(len(self.hashes)) and _mostly(self._words(text, least=1)[1])

    def without(self, text: str) -> str:
        """The text less the lines, or stretches of a long line, that were mostly seen."""
        if not len(self.hashes):
            return text
        starts, seen = self._words(text, least=_LINE_WORDS if "\n" in text.strip() else 1)
        stretches = _STRETCH.finditer(text)
        return "".join(each[0] for each in stretches if not _mostly(seen[slice(*starts.searchsorted(each.span()))]))

    def _words(self, text: str, least: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Where each starts, and whether it is in a run or a line of `least` words that was seen."""
        starts = np.array([word.start() for word in _WORD.finditer(text)], np.int64)
        hashes, spans = _spans(text)
        places = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        seen = np.zeros(len(starts), bool)
        for start, end in spans[(self.hashes[places] == hashes) & (spans[:, 1] - spans[:, 0] >= least)]:
            seen[start:end] = True
        return starts, seen


def _mostly(seen: NDArray[np.bool_]) -> bool:
    return bool(seen.sum() * 2 > len(seen))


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
