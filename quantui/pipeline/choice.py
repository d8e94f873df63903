"""Which method class serves a recipe and a model."""

from collections.abc import Sequence

from torch import Tensor

from quantui.pipeline.any_family import AnyAwq, AnyGptq, AnyRounding
from quantui.pipeline.awq_method import Awq
from quantui.pipeline.gptq_method import Gptq
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities


def choose_method(setting: Setting, batches: Sequence[Tensor], sensitivities: Sensitivities) -> Rounding:
    if not setting.model.architecture.in_branches:
        if setting.recipe.method == "rtn":
            return AnyRounding(setting)
        return AnyAwq(setting, batches) if setting.recipe.method == "awq" else AnyGptq(setting, batches)
    if setting.recipe.method == "rtn":
        return Rounding(setting)
    return Awq(setting, batches) if setting.recipe.method == "awq" else Gptq(setting, batches, sensitivities)
