"""A model's own processor: the text that stands for a picture in a prompt, and the pixels that its tower takes."""

import threading
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray
from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.models.mmproj import with_tower
from quantui.models.picture_tokens import EmbeddedPicture
from quantui.models.sight import most_together, why_no_pictures
from quantui.sources import model_classes
from quantui.sources.source import Source, fetch_side_files

# SmolVLM's own differs only for video, for which it needs more packages.
_PROCESSORS = {"smolvlm": "Idefics3Processor"}
_LAYOUTS_KEPT = 1024


class _Layout(NamedTuple):
    text: str
    columns: int


class PictureProcessor:
    """Needs no weights. Several threads may use it at once."""

    def __init__(self, source: Source) -> None:
        if reason := why_no_pictures(source):
            raise QuantUIError(reason)
        fetch_side_files(source)
        self.source, self.whole = source, with_tower(source)
        self._processor = _open(self.whole, model_classes.tokenizer(source))
        self.mark: str = self._processor.image_token
        """What a chat template writes for a picture."""
        self.placeholder: int = self._processor.image_token_ids[0]
        """The token that each of a picture's rows takes the place of."""
        self.placeholder_text: str = self._processor.tokenizer.convert_ids_to_tokens(self.placeholder)
        self.template: Any = self._processor.chat_template
        """The processor's, where the tokenizer's may be for text alone."""
        self._layouts, self._lock = dict[str, _Layout](), threading.Lock()

    def text(self, picture: Picture) -> str:
        """What takes the place of its mark: its placeholders, and the family's markup round them."""
        return self._layout(picture).text

    def tokens(self, picture: Picture) -> int:
        """Its placeholders."""
        return self.text(picture).count(self.placeholder_text)

    def filled(self, tokens: list[int], pictures: Sequence[Sequence[int]]) -> list[int]:
        """A prompt, with its pictures' own tokens in place of its placeholders."""
        if tokens.count(self.placeholder) != sum(map(len, pictures)):
            raise QuantUIError(
                f"The tokenizer of {self.source.name} does not keep {self.placeholder_text} whole and to the pictures. "
                "Put the original's tokenizer files beside its weights."
            )
        own = chain.from_iterable(pictures)
        return [next(own) if token == self.placeholder else token for token in tokens]

    def inputs(self, picture: Picture) -> dict[str, Tensor]:
        """They are made anew, since they take many times the memory of the picture."""
        return self._process(picture)[1]

    def embedded(self, picture: Picture, rows: NDArray[np.float32]) -> EmbeddedPicture:
        together = min(len(rows), most_together(self.whole))
        return EmbeddedPicture(rows, self.placeholder, together, self._layout(picture).columns)

    def _layout(self, picture: Picture) -> _Layout:
        if (layout := self._layouts.get(picture.digest)) is None:
            text, inputs = self._process(picture)
            grid = inputs.get("image_grid_thw")
            layout = _Layout(text, 0 if grid is None else int(grid[0, 2]) // self._processor.image_processor.merge_size)
            self._layouts = dict([*self._layouts.items(), (picture.digest, layout)][-_LAYOUTS_KEPT:])
        return layout

    def _process(self, picture: Picture) -> tuple[str, dict[str, Tensor]]:
        image = picture.image()
        try:
            with self._lock:
                made = self._processor(images=[image], text=[self.mark], return_text_replacement_offsets=True)
            [[found]] = made.pop("text_replacement_offsets")
            return found["replacement"], dict(made.convert_to_tensors("pt"))
        except Exception as error:  # Each family checks its sizes in its own way.
            raise QuantUIError(
                f"The model's image processor refuses a picture of {image.width:,} × {image.height:,} pixels "
                f"({error!s:.200}). Crop or scale it."
            ) from error


def _open(source: Source, tokenizer: Any) -> Any:
    """For pictures alone, and on Pillow: video and sound would need torchvision and more. It changes `tokenizer`."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    family = source.config["model_type"]
    whole = getattr(transformers, _PROCESSORS.get(family) or str(PROCESSOR_MAPPING_NAMES[family]))
    partial: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    try:
        settings = whole.get_processor_dict(source.folder)[0]
        images = transformers.AutoImageProcessor.from_pretrained(source.folder, backend="pil", trust_remote_code=False)
        parts = dict.fromkeys(whole.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
        return partial.from_dict(settings | parts)
    except Exception as error:
        raise QuantUIError(
            f"The image processor of {source.name} cannot be loaded ({error!s:.200}). "
            "Put the original's preprocessor_config.json, processor_config.json and tokenizer beside its weights."
        ) from error
