"""The pictures in a tensor of windows, where the token -1 - n is row n of them all, end to end."""

import functools
import logging
from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from quantui.core.atomic_files import atomic_write
from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.core.progress import OnStep, ignore_steps
from quantui.models.picture_tokens import EmbeddedPicture, PictureToken
from quantui.sources.source import Source

if TYPE_CHECKING:
    from quantui.models.picture_processor import PictureProcessor

logger = logging.getLogger(__name__)

_MOST_ROWS = 1 << 24  # Some streams carry their tokens in float32.


@dataclass(frozen=True)
class EmbeddedPictures:
    starts: list[int]
    pictures: list[EmbeddedPicture]

    @property
    def are_like_text(self) -> bool:
        """Whether masks and positions are as they would be without them."""
        return not any(picture.together or picture.columns for picture in self.pictures)

    def tokens(self, window: Iterable[int]) -> list[int]:
        """As a decoder takes them."""

        def of_picture(row: int) -> PictureToken:
            number = bisect(self.starts, row) - 1
            return PictureToken(self.pictures[number], row - self.starts[number])

        return [token if token >= 0 else of_picture(-1 - token) for token in window]


class PictureTable:
    """Numbers pictures as they are met, which needs no weights."""

    def __init__(self, source: Source) -> None:
        self.source, self._rows = source, 0
        self._pictures: dict[str, tuple[int, Picture]] = {}

    @functools.cached_property
    def processor(self) -> "PictureProcessor":
        from quantui.models.picture_processor import PictureProcessor  # Seconds of imports, which text must not pay.

        return PictureProcessor(self.source)

    def tokens(self, picture: Picture) -> range:
        count = self.processor.tokens(picture)
        if picture.digest not in self._pictures:
            if self._rows + count > _MOST_ROWS:
                raise QuantUIError(f"The pictures take over {_MOST_ROWS:,} tokens. Ask for fewer samples.")
            self._pictures[picture.digest], self._rows = (self._rows, picture), self._rows + count
        start = self._pictures[picture.digest][0]
        return range(-1 - start, -1 - start - count, -1)

    def plain(self, windows: Tensor) -> Tensor:
        """As the tokenizer has them."""
        return windows.where(windows >= 0, self.processor.placeholder) if self._pictures else windows

    def shown_in(self, windows: Tensor) -> list[tuple[int, Picture]]:
        """Each with its first row."""
        known = list(self._pictures.values())
        starts = torch.tensor([start for start, _ in known], dtype=torch.int64)
        return [
            known[at - 1] for at in torch.bucketize(-1 - windows[windows < 0], starts, right=True).unique().tolist()
        ]

    def digests(self, windows: Tensor) -> list[str]:
        return [picture.digest for _, picture in self.shown_in(windows)]

    def identity(self, windows: Tensor) -> Tensor:
        """The windows, or if they have pictures, numbers that change with any of those too."""
        digests = list(bytes.fromhex("".join(self.digests(windows))))
        return torch.cat([windows.flatten(), torch.tensor(digests)]) if digests else windows

    def embed(self, windows: Tensor, folder: Path, on_step: OnStep = ignore_steps) -> EmbeddedPictures | None:
        """Their rows wait in files in `folder`, where a later attempt finds them."""
        if not (shown := self.shown_in(windows)):
            return None
        from quantui.models.tower import Tower

        logger.info("Running the vision tower on %d pictures", len(shown))
        tower, embedded = Tower(self.processor), list[EmbeddedPicture]()
        folder.mkdir(parents=True, exist_ok=True)
        for _, picture in shown:
            on_step(len(embedded), len(shown))
            if not (file := folder / f"{picture.digest}.npy").exists():
                with atomic_write(file) as draft:
                    np.save(draft, tower.embed(picture).rows)
            embedded.append(self.processor.embedded(picture, np.load(file, mmap_mode="r")))
        on_step(len(shown), len(shown))
        return EmbeddedPictures([start for start, _ in shown], embedded)
