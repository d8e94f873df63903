"""The block loop: chooses the widths, then quantizes and writes one branch after another."""

import logging
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from quantui.checkpoint.dtypes import stored_dtype
from quantui.families.layout import Branch
from quantui.methods.effort import sensitivity_windows
from quantui.pipeline.executor import make_method
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.saving import ModelWriter, carry_over
from quantui.pipeline.sensitivity import Sensitivities
from quantui.pipeline.widths import measure_losses
from quantui.planning.allocation import allocate
from quantui.planning.output import linear_bytes, usable_widths
from quantui.scheme import Scheme
from quantui.tracker import ALLOCATING, QUANTIZING, WEIGHING, Tracker

logger = logging.getLogger(__name__)


def quantize_blocks(
    setting: Setting, windows: Tensor, linear_budget: int | None, writer: ModelWriter, tracker: Tracker
) -> dict[str, Scheme]:
    """Write every tensor of the result. With a `linear_budget` in bytes, widths are chosen to fill it."""
    model, recipe = setting.model, setting.recipe
    blocks = model.architecture.blocks
    sensitivities = Sensitivities(setting.store.folder, model.device, keep_gradients=linear_budget is not None)
    measured = _spread(windows, sensitivity_windows(recipe, len(windows), model.architecture.in_branches))
    if len(measured):
        sensitivities.measure(model, measured, recipe.seed, tracker.counter(WEIGHING, "steps", 2 * blocks))
    if linear_budget is not None:
        step = tracker.counter(ALLOCATING, "blocks", blocks)
        setting = replace(
            setting, schemes=_choose_schemes(setting, windows, measured, sensitivities, linear_budget, step)
        )

    step = tracker.counter(QUANTIZING, "blocks", blocks)
    method = make_method(setting, windows, sensitivities)
    written: set[str] = set()
    for index in range(blocks):
        for layout in model.layouts(index):
            written |= _write_branch(method, index, layout, writer)
        logger.info("Block %d of %d is done", index + 1, blocks)
        step()
    del method
    carry_over(model.checkpoint, writer, written)
    return dict(setting.schemes)


def _spread(windows: Tensor, count: int) -> Tensor:
    return windows[[(2 * number + 1) * len(windows) // (2 * count) for number in range(count)]]


def _choose_schemes(
    setting: Setting,
    windows: Tensor,
    measured: Tensor,
    sensitivities: Sensitivities,
    budget: int,
    step: Callable[[], None],
) -> dict[str, Scheme]:
    trial = replace(setting, recipe=replace(setting.recipe, effort="fast"), warn=logger.debug)
    losses = measure_losses(make_method(trial, windows, sensitivities), measured, sensitivities, step)
    shapes, schemes = setting.model.architecture.linear_shapes(), setting.schemes

    def size(linears: tuple[str, ...], bits: int) -> int:
        return sum(
            linear_bytes(shapes[name], replace(schemes[name], bits=bits), setting.recipe.format) for name in linears
        )

    widths = allocate(losses, size, budget, usable_widths(setting.recipe))
    return {name: replace(schemes[name], bits=bits) for name, bits in widths.items()}


def _write_branch(method: Rounding, index: int, layout: Branch, writer: ModelWriter) -> set[str]:
    """Returns the names of the source's tensors that it replaces."""
    model, written = method.setting.model, set[str]()
    branch = model.branch(index, layout)
    for stage in method.quantize(index, branch):  # Written as they come: a block's experts may not fit together.
        weights = {f"{module}.weight": weight for module, weight in stage.items()}
        writer.add(weights)
        written |= weights.keys()
    floats = {name: tensor for name, tensor in branch.parameters().items() if name not in written}
    for name, tensor in floats.items():
        linear = name.removesuffix(".weight") in method.setting.schemes
        floats[name] = tensor.to(model.checkpoint.dtype if linear else stored_dtype(model.checkpoint.tensors[name]))
    writer.add(floats)
    return written | floats.keys()
