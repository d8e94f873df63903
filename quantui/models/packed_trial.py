"""Packs a weightless model's linears as transformers does to load a result, and notes where the family objects."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from quantui.formats.description import PackingFault
from quantui.formats.module_names import is_expert
from quantui.models.origins import Origins
from quantui.models.skeleton import build
from quantui.models.structure import Converted
from quantui.sources.source import Source

_WANTS_FLOATS = "its code for this family wants float weights as it loads"


def packing_obstacles(source: Source, origins: Origins, paths: Collection[str]) -> dict[str, str]:
    """The reason, by `PackingFault`. `paths` are those of the quantized linears."""
    model, obstacles = build(source), dict[str, str]()
    # Its converters of weights are all made to unpack experts, and then drop any other tensor.
    converted = (origins.find(path) for path in model.state_dict() if not is_expert(path))
    if any(isinstance(each, Converted) and each.sources[0][1].endswith(".weight") for each in converted):
        obstacles[PackingFault.CONVERTS_TENSORS] = "it cannot rearrange this family's tensors while it unpacks others"

    linears = {path: model.get_submodule(path) for path in paths}
    for linear in linears.values():  # compressed-tensors keeps a module, and takes its weight away.
        del linear.weight
    if not _initializes(model):
        obstacles[PackingFault.INITIALIZES_WEIGHTS] = _WANTS_FLOATS
    for path, linear in linears.items():  # GPTQModel puts one of its own in its place.
        model.set_submodule(path, stand_in := nn.Module())
        stand_in.bias = linear.bias
    if not _initializes(model):
        obstacles[PackingFault.INITIALIZES_MODULES] = _WANTS_FLOATS

    for path, linear in linears.items():
        reason = f"it has no packed form of this family's `{type(linear).__name__}`"
        if not isinstance(linear, nn.Linear):
            obstacles[PackingFault.NOT_LINEAR] = reason
        elif type(linear) is not nn.Linear:
            obstacles[PackingFault.LINEAR_SUBCLASS] = reason
        if not should_convert_module(path, list(model._keep_in_fp32_modules or ())):
            obstacles[PackingFault.KEEPS_FLOAT32] = f"it takes {path} only in floats"
    return obstacles


def _initializes(model: Any) -> bool:
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
    except AttributeError:
        return False
    return True
