"""A GGUF model's config and tensors as transformers has them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantui.core.ggml_types import ggml_scheme
from quantui.sources.gguf_families.family import EMBEDDING
from quantui.sources.gguf_families.registry import block_count, config_from_gguf, family_of, tensors_from_gguf
from quantui.sources.gguf_families.rules import GgufView
from quantui.sources.gguf_model import GgufModel
from quantui.sources.headers import TensorInfo


def config_of(model: GgufModel) -> dict[str, Any]:
    """A config class's default tokens may lie outside this vocabulary, so all three are stated."""
    config = config_from_gguf(model.keys, model.shapes, model.values)
    stated = {role: model.keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    rows = model.tensors[EMBEDDING].shape[0]
    known = {role: number for role, number in stated.items() if type(number) is int and 0 <= number < rows}
    return config | {f"{role}_token_id": known.get(role) for role in ("bos", "eos", "pad")}


def is_described_by(model: GgufModel, config: Mapping[str, Any]) -> bool:
    """Whether a config.json could be that of its original."""
    family, text, own = family_of(config), config.get("text_config") or config, model.architecture
    if family is None or own not in family.architectures:
        return False
    keys = {key.removeprefix(f"{own}."): value for key, value in model.keys.items()}
    sizes = {"hidden_size": keys["embedding_length"], "num_hidden_layers": block_count(keys)}
    return all(text.get(key, size) == size for key, size in sizes.items())


def views_of(model: GgufModel, config: Mapping[str, Any]) -> dict[str, GgufView]:
    return tensors_from_gguf(model.keys, config, model.shapes)


def keeps_type(model: GgufModel, name: str, view: GgufView) -> bool:
    """Whether it can be read in its stored type. If not, its tensors are widened to float32 first."""
    first, *others = (model.tensors[stored] for stored in view.stored)
    block = ggml_scheme(first.dtype).group_size if first.in_blocks else 1
    alike = view.keeps_blocks(block) and all(other.dtype == first.dtype for other in others)
    return alike and (not first.in_blocks or _is_matrix(name, view))


def described(model: GgufModel, name: str, view: GgufView) -> TensorInfo:
    """A matrix that comes from blocks counts as quantized, even where it has to be widened."""
    stored = [model.tensors[each] for each in view.stored]
    first, weights = next((info for info in stored if info.in_blocks), stored[0]), math.prod(view.shape)
    if (kept := keeps_type(model, name, view)) or (first.in_blocks and _is_matrix(name, view)):
        whole = first.shape == view.shape and not view.places[0].rule.steps
        nbytes = weights * first.nbytes // math.prod(first.shape)
        return replace(first, shape=view.shape, nbytes=nbytes, offset=first.offset if whole else None, widened=not kept)
    return TensorInfo("F32", view.shape, 4 * weights, first.file)


def _is_matrix(name: str, view: GgufView) -> bool:
    return len(view.shape) == 2 and name.endswith(".weight")
