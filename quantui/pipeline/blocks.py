"""The block loop: chooses the widths, then quantizes, writes and commits one block after another."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain

from torch import Tensor

from quantui.core.progress import OnStep
from quantui.core.scheme import IntScheme
from quantui.core.tracker import ALLOCATING, QUANTIZING, WEIGHING, Tracker
from quantui.formats.base import ModelWriter
from quantui.methods.effort import sensitivity_windows
from quantui.models.layout import Branch
from quantui.pipeline.executor import Executor, Losses, WorkerLostError
from quantui.pipeline.journal import Journal
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.probe import Probe
from quantui.pipeline.saving import carry_over
from quantui.pipeline.sensitivity import Sensitivities
from quantui.pipeline.trouble import note_clipping
from quantui.planning.allocation import allocate
from quantui.planning.output import linear_bytes, usable_widths
from quantui.sources.dtypes import stored_dtype

logger = logging.getLogger(__name__)

_PROBE = "probe"


class BlockLoop:
    def __init__(
        self, setting: Setting, windows: Tensor, executor: Executor, journal: Journal, tracker: Tracker
    ) -> None:
        self._setting, self._windows, self._executor = setting, windows, executor
        self._journal, self._tracker = journal, tracker
        self._blocks = setting.model.architecture.blocks

    def run(self, linear_budget: int | None, probe_tokens: Tensor) -> None:
        """Give the writer every tensor that it lacks. With a `linear_budget` in bytes, widths are chosen to fill it."""
        journal, setting = self._journal, self._setting
        sensitivities = Sensitivities(journal.workspace.kept, setting.model.device, linear_budget is not None)
        if not journal.last.weighed:
            self._weigh(sensitivities, linear_budget)
        setting = replace(setting, schemes=with_widths(setting.schemes, journal.last.widths))

        on_step = self._tracker.steps(QUANTIZING, "blocks")
        on_step(journal.last.blocks, self._blocks)
        while journal.last.blocks < self._blocks:
            try:
                self._quantize(self._executor.method(setting, self._windows, sensitivities), probe_tokens, on_step)
            except WorkerLostError:
                logger.info("Going back to the start of block %d", journal.last.blocks + 1)
                journal.rewind()
        carry_over(setting.model.checkpoint, journal.writer, set(journal.last.written))

    def _weigh(self, sensitivities: Sensitivities, linear_budget: int | None) -> None:
        """Both passes keep their own place in the folder of `sensitivities`."""
        setting, windows, journal = self._setting, self._windows, self._journal
        count = sensitivity_windows(setting.recipe, len(windows), setting.model.architecture.in_branches)
        if not count and linear_budget is None:
            return
        measured = windows[[(2 * number + 1) * len(windows) // (2 * count) for number in range(count)]]
        if count:
            self._executor.weigh(setting, measured, sensitivities, self._counter(WEIGHING, "steps", 2 * self._blocks))
        widths = {}
        if linear_budget is not None:
            trial = replace(setting, recipe=replace(setting.recipe, effort="fast"), warn=logger.debug)
            step = self._counter(ALLOCATING, "blocks", self._blocks)
            losses = self._executor.losses(trial, windows, measured, sensitivities, step)
            widths = _choose_widths(setting, losses, linear_budget)
        journal.commit(weighed=True, widths=widths)
        sensitivities.bundle("trial").clear()

    def _counter(self, stage: str, unit: str, total: int) -> Callable[[], None]:
        count = self._tracker.counter(stage, unit, total)

        def step() -> None:
            if not self._journal.workspace.commit_file.exists():  # From now on there is work to lose.
                self._journal.commit()
            count()

        return step

    def _quantize(self, method: Rounding, probe_tokens: Tensor, on_step: OnStep) -> None:
        journal, model = self._journal, method.setting.model
        if journal.last.blocks:
            saved = journal.streams
            method.restore_streams(lambda name, number: saved[f"{name}.{number}"])
            probe = Probe(method.retry_on_oom(lambda: saved[_PROBE].to(model.device)))
        else:
            probe = Probe(model.embed(probe_tokens))
        for index in range(journal.last.blocks, self._blocks):
            written = set[str]()
            for layout in model.layouts(index):
                written |= _write_branch(method, index, layout, journal.writer, probe)
            errors = [*journal.last.block_errors, method.retry_on_oom(probe.end_block)]
            streams = ((f"{name}.{number}", batch) for name, number, batch in method.export_streams())
            journal.commit(
                chain([(_PROBE, probe.hidden)], streams) if index + 1 < self._blocks else None,
                blocks=index + 1,
                written=[*journal.last.written, *sorted(written)],
                block_errors=errors,
            )
            logger.info("Block %d of %d is done", index + 1, self._blocks)
            self._tracker.block_errors = tuple(errors)
            on_step(index + 1, self._blocks)


def with_widths(schemes: Mapping[str, IntScheme], widths: Mapping[str, int]) -> dict[str, IntScheme]:
    return {name: replace(scheme, bits=widths.get(name, scheme.bits)) for name, scheme in schemes.items()}


def _choose_widths(setting: Setting, losses: Losses, budget: int) -> dict[str, int]:
    shapes, schemes = setting.model.architecture.linear_shapes(), setting.schemes

    def size(linears: tuple[str, ...], bits: int) -> int:
        return sum(
            linear_bytes(shapes[name], replace(schemes[name], bits=bits), setting.recipe.format) for name in linears
        )

    return dict(allocate(losses, size, budget, usable_widths(setting.recipe)))


def _write_branch(method: Rounding, index: int, layout: Branch, writer: ModelWriter, probe: Probe) -> set[str]:
    """Returns the names of the source's tensors that it replaces."""
    model, written = method.setting.model, set[str]()
    branch = model.branch(index, layout)
    method.retry_on_oom(lambda: probe.before(branch))
    for stage in method.quantize(index, branch):  # Written as they come: a block's experts may not fit together.
        weights = {f"{module}.weight": weight for module, weight in stage.items()}
        note_clipping(method.setting.warn, stage)
        writer.add(weights)
        written |= weights.keys()
    method.retry_on_oom(lambda: probe.after(branch))
    floats = {name: tensor for name, tensor in branch.parameters().items() if name not in written}
    for name, tensor in floats.items():
        linear = name.removesuffix(".weight") in method.setting.schemes
        floats[name] = tensor.to(model.checkpoint.dtype if linear else stored_dtype(model.checkpoint.tensors[name]))
    writer.add(floats)
    return written | floats.keys()
