"""Where a job's passes over the calibration text run: in this process, or on a cluster's workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from quantui.pipeline.choice import choose_method
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities
from quantui.pipeline.widths import measure_losses
from quantui.planning.footprint import windows_per_batch

Step = Callable[[], None]
Losses = dict[tuple[str, ...], float]


class WorkerLostError(Exception):
    """The method is spent. Ask the executor for another, and go back to the last block that was saved."""


class Executor:
    """Runs everything here."""

    def weigh(self, setting: Setting, measured: Tensor, sensitivities: Sensitivities, step: Step) -> None:
        """The backward pass, which leaves its files in the folder of `sensitivities`."""
        sensitivities.measure(setting.model, measured, setting.recipe.seed, step)

    def losses(
        self, trial: Setting, windows: Tensor, measured: Tensor, sensitivities: Sensitivities, step: Step
    ) -> Losses:
        """What rounding each set of linears costs. It uses up the gradients that `weigh` kept."""
        return measure_losses(self.method(trial, windows, sensitivities), measured, sensitivities, step)

    def method(self, setting: Setting, windows: Tensor, sensitivities: Sensitivities) -> Rounding:
        return choose_method(setting, in_batches(windows), sensitivities)


OpenExecutor = Callable[[], AbstractContextManager[Executor]]
"""Its workers start in the background, and are freed on the way out."""


def in_batches(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(windows_per_batch(windows.shape[1]))
