"""Where a method runs."""

from torch import Tensor

from quantui.pipeline.choice import choose_method
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities
from quantui.planning.footprint import windows_per_batch


def make_method(setting: Setting, windows: Tensor, sensitivities: Sensitivities) -> Rounding:
    return choose_method(setting, windows.split(windows_per_batch(windows.shape[1])), sensitivities)
