"""A model's vision tower and projector, run in float32 by transformers' own classes."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.formats.reader import Checkpoint
from quantui.models.mmproj import read_mmproj
from quantui.models.origins import Origins
from quantui.models.picture_processor import PictureProcessor
from quantui.models.picture_tokens import EmbeddedPicture
from quantui.models.skeleton import build, override, place, unfilled
from quantui.models.tensors import require_shape

_RECENT_BYTES = 256 << 20


class Tower:
    """Its weights are read for the first picture. Several threads may use it, and their pictures take turns."""

    def __init__(self, processor: PictureProcessor) -> None:
        self.processor, self._lock = processor, threading.Lock()
        self._known = WeakValueDictionary[str, EmbeddedPicture]()
        """By digest. While any cache holds a picture's tokens, the picture gets the same ones again."""
        self._recent: dict[str, EmbeddedPicture] = {}

    def embed(self, picture: Picture) -> EmbeddedPicture:
        if known := self._known.get(picture.digest):
            return known
        with self._lock:
            embedded = self._known[picture.digest] = self._known.get(picture.digest) or self._run(picture)
            self._recent[picture.digest] = embedded
            while sum(each.rows.nbytes for each in self._recent.values()) > _RECENT_BYTES:
                del self._recent[next(iter(self._recent))]
        return embedded

    @torch.no_grad()
    def _run(self, picture: Picture) -> EmbeddedPicture:
        processor, model = self.processor, self._model
        inputs, config = processor.inputs(picture), model.config
        taken = inputs.keys() & inspect.signature(model.get_image_features).parameters.keys()
        output = model.get_image_features(**{name: inputs[name] for name in taken}, return_dict=True).pooler_output
        rows = torch.cat([each.reshape(-1, each.shape[-1]) for each in output])
        if rows.shape != (wanted := (processor.tokens(picture), config.get_text_config().hidden_size)):
            raise QuantUIError(
                f"The vision tower of {processor.source.name} gives {list(rows.shape)} values, where its processor "
                f"and its language model have room for {list(wanted)}. Restore the original's config files."
            )
        if not rows.isfinite().all():
            raise QuantUIError(f"The vision tower gives NaN. {processor.source.name} is damaged: download it again.")
        return processor.embedded(picture, rows.contiguous().numpy())

    @functools.cached_property
    def _model(self) -> Any:
        """With no weights in its language half."""
        source, model = self.processor.source, build(self.processor.whole)
        if not hasattr(model.base_model, "get_image_features"):
            raise QuantUIError(f"The config of {source.name} names a class for text alone. Restore the original.")
        read = read_mmproj(source, model) if source.gguf else _reader(Checkpoint(source), model)
        unfilled(model, torch.device("cpu"))
        unused = {*model.get_decoder().modules(), model.get_output_embeddings()}
        for path, old in model.state_dict(keep_vars=True).items():
            owner, _, leaf = path.rpartition(".")
            if (module := model.get_submodule(owner)) in unused or "audio" in path:
                continue
            tensor = read(path)
            require_shape(path, tensor.shape, old.shape)
            if type(module) is nn.Linear and leaf == "weight":
                override(module, functools.partial(_widening_linear, module, tensor))
            else:
                place(model, path, tensor.to(old.dtype, copy=True))
        return model.base_model


def _reader(checkpoint: Checkpoint, model: Any) -> Callable[[str], Tensor]:
    origins, state = Origins(checkpoint.source, model), model.state_dict()
    return lambda path: checkpoint.tensor(str(origins.require(path, state[path].shape)))


def _widening_linear(module: nn.Linear, weight: Tensor, inputs: Tensor) -> Tensor:
    """The weight stays in its file and in 16 bits. Beside a picture's many patches, widening it costs nothing."""
    return nn.functional.linear(inputs, weight.float(), module.bias)
