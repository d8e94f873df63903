"""The block loop: chooses the widths, then quantizes, writes and commits one block after another."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from torch import Tensor

from quantui.core.progress import OnStep
from quantui.core.scheme import Scheme
from quantui.core.tracker import ALLOCATING, MEASURING, QUANTIZING, Tracker
from quantui.formats.base import ModelWriter
from quantui.formats.registry import FORMATS
from quantui.methods.effort import EFFORTS
from quantui.methods.fallbacks import note_clipping
from quantui.methods.quantizer import Quantizer
from quantui.methods.registry import METHODS
from quantui.models.loaded import BlockSublayer
from quantui.pipeline.executor import Executor, JobContext, Losses, WorkerLostError
from quantui.pipeline.journal import Journal
from quantui.pipeline.probe import BlockErrors
from quantui.pipeline.saving import carry_over
from quantui.pipeline.sensitivity import Sensitivities
from quantui.planning.allocation import allocate
from quantui.planning.output import usable_widths
from quantui.sources.dtypes import DTYPES

logger = logging.getLogger(__name__)

_PROBE = "probe"


class BlockLoop:
    def __init__(
        self, job: JobContext, windows: Tensor, executor: Executor, journal: Journal, tracker: Tracker
    ) -> None:
        self._job, self._windows, self._executor = job, windows, executor
        self._journal, self._tracker = journal, tracker
        self._blocks = job.model.spec.blocks

    def run(self, linear_budget: int | None, probe_tokens: Tensor) -> None:
        """Give the writer every tensor that it lacks. With a `linear_budget` in bytes, widths are chosen to fill it."""
        journal, job = self._journal, self._job
        sensitivities = Sensitivities(journal.workspace.kept, job.model, linear_budget is not None)
        for message in _left_out(job):
            job.warn(message)
        if not journal.last.weighed:
            self._measure(sensitivities, linear_budget)
        job = replace(job, schemes=with_widths(job.schemes, journal.last.widths))

        on_step = self._tracker.steps(QUANTIZING, "blocks")
        on_step(journal.last.blocks, self._blocks)
        while journal.last.blocks < self._blocks:
            try:
                self._quantize(self._executor.quantizer(job, self._windows, sensitivities), probe_tokens, on_step)
            except WorkerLostError:
                logger.info("Going back to the start of block %d", journal.last.blocks + 1)
                journal.rewind()
        carry_over(job.model.checkpoint, journal.writer, set(journal.last.written))

    def _measure(self, sensitivities: Sensitivities, linear_budget: int | None) -> None:
        """Both passes keep their own place in the folder of `sensitivities`."""
        job, windows, journal = self._job, self._windows, self._journal
        differentiable = job.model.structure.differentiable
        count = job.recipe.sensitivity_windows(len(windows), differentiable)
        if not count and linear_budget is None:
            return
        measured = windows[[(2 * number + 1) * len(windows) // (2 * count) for number in range(count)]]
        if differentiable:
            self._executor.measure_sensitivity(
                job, measured, sensitivities, self._counter(MEASURING, "steps", 2 * self._blocks)
            )
        widths = {}
        if linear_budget is not None:
            trial = replace(job, recipe=replace(job.recipe, effort="fast"), warn=logger.debug)
            step = self._counter(ALLOCATING, "blocks", self._blocks)
            losses = self._executor.losses(trial, windows, measured, sensitivities, step)
            widths = _choose_widths(job, losses, linear_budget)
        journal.commit(weighed=True, widths=widths)
        sensitivities.file("trial").clear()

    def _counter(self, stage: str, unit: str, total: int) -> Callable[[], None]:
        count = self._tracker.counter(stage, unit, total)

        def step() -> None:
            if not self._journal.workspace.commit_file.exists():  # From now on there is work to lose.
                self._journal.commit()
            count()

        return step

    def _quantize(self, quantizer: Quantizer, probe_tokens: Tensor, on_step: OnStep) -> None:
        journal, model = self._journal, quantizer.context.model
        if journal.last.blocks:
            saved = journal.streams
            # Before journal version 3, most families' streams had a last column of token ids.
            columns = slice(model.structure.stream_width if model.structure.direct else None)
            quantizer.restore_streams(lambda name, number: saved[f"{name}.{number}"][..., columns])
            probe = BlockErrors(quantizer.retry_on_oom(lambda: saved[_PROBE][..., columns].to(model.device)))
        else:
            probe = BlockErrors(model.embed(probe_tokens))
        for index in range(journal.last.blocks, self._blocks):
            written = set[str]()
            for number in model.sublayers(index):
                written |= _write_sublayer(quantizer, model.load(index, number), journal.writer, probe)
            errors = [*journal.last.block_errors, quantizer.retry_on_oom(probe.end_block)]
            streams = ((f"{name}.{number}", batch) for name, number, batch in quantizer.export_streams())
            journal.commit(
                chain([(_PROBE, probe.hidden)], streams) if index + 1 < self._blocks else None,
                blocks=index + 1,
                written=[*journal.last.written, *sorted(written)],
                block_errors=errors,
            )
            logger.info("Block %d of %d is done", index + 1, self._blocks)
            self._tracker.block_errors = tuple(errors)
            on_step(index + 1, self._blocks)


def _left_out(job: JobContext) -> Iterator[str]:
    """The method's steps that this model's structure rules out."""
    structure, method, effort = job.model.structure, METHODS[job.recipe.method], EFFORTS[job.recipe.effort]
    if method.sensitivity_tokens(effort) != 0 and not structure.differentiable:
        yield "Token weights and row feedback did not apply, since this family's code has no quick backward pass."
    found: dict[tuple[str, str], dict[str, None]] = {}
    for sublayer in chain.from_iterable(job.model.spec.sublayers):
        for step, path, reason in method.left_out(sublayer, effort, job.recipe.keep_basis):
            found.setdefault((step, reason), {})[path] = None
    for (step, reason), paths in found.items():
        yield f"{step} did not apply to {', '.join(paths)}, since {reason}."


def with_widths(schemes: Mapping[str, Scheme], widths: Mapping[str, int]) -> dict[str, Scheme]:
    return {name: replace(scheme, bits=widths.get(name, scheme.bits)) for name, scheme in schemes.items()}


def _choose_widths(job: JobContext, losses: Losses, budget: int) -> dict[str, int]:
    shapes, schemes, format = job.model.spec.linear_shapes(), job.schemes, FORMATS[job.recipe.format]

    def size(linears: tuple[str, ...], bits: int) -> int:
        return sum(format.linear_bytes(shapes[name], replace(schemes[name], bits=bits)) for name in linears)

    return dict(allocate(losses, size, budget, usable_widths(job.recipe)))


def _write_sublayer(quantizer: Quantizer, sublayer: BlockSublayer, writer: ModelWriter, probe: BlockErrors) -> set[str]:
    """Returns the names of the source's tensors that it replaces."""
    model, written = quantizer.context.model, set[str]()
    quantizer.retry_on_oom(lambda: probe.before(sublayer))
    for rounded in quantizer.quantize(sublayer):  # Written as they come: a block's experts may not fit together.
        weights = {f"{module}.weight": weight for module, weight in rounded.items()}
        note_clipping(quantizer.context.warn, rounded)
        writer.add(weights)
        written |= weights.keys()
    quantizer.retry_on_oom(lambda: probe.after(sublayer))
    floats = {name: tensor for name, tensor in sublayer.parameters().items() if name not in written}
    for name, tensor in floats.items():
        linear = name.removesuffix(".weight") in quantizer.context.schemes
        floats[name] = tensor.to(model.checkpoint.dtype if linear else DTYPES[model.checkpoint.tensors[name].dtype])
    writer.add(floats)
    return written | floats.keys()
