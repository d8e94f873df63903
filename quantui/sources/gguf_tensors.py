"""A GGUF model's config and tensors as transformers has them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_layout import deinterleave, from_gguf_name, is_interleaved
from quantui.sources.gguf_model import GgufModel
from quantui.sources.headers import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GgufView:
    shape: tuple[int, ...]
    stored: tuple[str, ...]
    head_size: int
    keeps_blocks: bool = True

    def read(self, get: Callable[[str], Tensor]) -> Tensor:
        tensor = get(self.stored[0])
        return deinterleave(tensor, self.head_size) if self.head_size else tensor


def config_of(model: GgufModel) -> dict[str, Any]:
    raise QuantUIError("QuantUI reads a GGUF file in the folder that it wrote it to, with the config and tokenizer.")


def views_of(model: GgufModel, config: Mapping[str, Any]) -> dict[str, GgufView]:
    own, keys = model.architecture, model.keys
    size = keys.get(
        f"{own}.attention.key_length", keys[f"{own}.embedding_length"] // keys[f"{own}.attention.head_count"]
    )
    names = {stored: from_gguf_name(stored, own) for stored in model.tensors}
    return {
        name: GgufView(model.tensors[stored].shape, (stored,), size * is_interleaved(name, own))
        for stored, name in names.items()
        if name
    }


def keeps_type(model: GgufModel, name: str, view: GgufView) -> bool:
    """Whether it can be read in its stored type. If not, its tensors are widened to float32 first."""
    first, *others = (model.tensors[stored] for stored in view.stored)
    alike = view.keeps_blocks and all(other.dtype == first.dtype for other in others)
    return alike and (not first.in_blocks or _is_matrix(name, view))


def described(model: GgufModel, name: str, view: GgufView) -> TensorInfo:
    """A matrix that comes from blocks counts as quantized, even where it has to be widened."""
    stored = [model.tensors[each] for each in view.stored]
    first, weights = next((info for info in stored if info.in_blocks), stored[0]), math.prod(view.shape)
    if keeps_type(model, name, view) or (first.in_blocks and _is_matrix(name, view)):
        whole = keeps_type(model, name, view) and [first.shape] == [view.shape] * len(stored)
        nbytes = weights * first.nbytes // math.prod(first.shape)
        return replace(first, shape=view.shape, nbytes=nbytes, offset=first.offset if whole else None)
    return TensorInfo("F32", view.shape, 4 * weights, first.file)


def _is_matrix(name: str, view: GgufView) -> bool:
    return len(view.shape) == 2 and name.endswith(".weight")
