"""A loaded model's part in reading pictures. None of it is loaded until the first comes."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedTokenizerBase

from quantui.core.pictures import Picture
from quantui.engine.errors import RequestError
from quantui.engine.parsing.reply_format import OWN_TAGS
from quantui.hardware.cpu import team_threads
from quantui.models.sight import why_no_pictures
from quantui.sources.picture_template import PictureTemplate
from quantui.sources.source import Source

if TYPE_CHECKING:
    from quantui.models.tower import Tower


class PictureReader:
    """Several threads may use it at once, and none holds up the decoder."""

    def __init__(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, template_given: bool, threads: int | None
    ) -> None:
        self._source, self._tokenizer, self._template_given, self._threads = source, tokenizer, template_given, threads
        self._lock = threading.Lock()
        self._opened: tuple[PictureTemplate, Tower] | None = None

    @property
    def template(self) -> PictureTemplate:
        return self._open()[0]

    def size(self, picture: Picture) -> int:
        """In tokens."""
        return self._open()[1].processor.tokens(picture)

    def filled(self, tokens: list[int], pictures: Sequence[Picture]) -> list[int]:
        """Runs the tower on those that it has not seen lately."""
        tower = self._open()[1]
        torch.set_num_threads(team_threads(self._threads))
        return tower.processor.filled(tokens, [tower.embed(picture).tokens() for picture in pictures])

    def _open(self) -> "tuple[PictureTemplate, Tower]":
        with self._lock:
            if self._opened is None:
                if reason := why_no_pictures(self._source):
                    raise RequestError(f"{reason} Leave the pictures out, or choose another model.", "messages")
                from quantui.models.picture_processor import PictureProcessor  # Seconds' worth of imports.
                from quantui.models.tower import Tower

                processor = PictureProcessor(self._source)
                template = PictureTemplate(self._tokenizer, processor, tags=OWN_TAGS, given=self._template_given)
                self._opened = template, Tower(processor)
            return self._opened
