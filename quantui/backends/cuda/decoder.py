"""The `cuda` backend: a model's blocks in stages, each on the device that the placement gives it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from quantui.backends.cuda.agreement import disagreement, trial_steps
from quantui.backends.cuda.cpu_stage import CpuStage
from quantui.backends.cuda.gpu_stage import GpuStage
from quantui.backends.cuda.graphs import Recorder
from quantui.backends.cuda.int4 import KernelChooser
from quantui.backends.cuda.linear import TOKENS_FOR_EACH_KERNEL, Norm, TritonLinear
from quantui.backends.cuda.parts import Part, block_count
from quantui.backends.cuda.pictures import Placer
from quantui.backends.cuda.placement import CPU, Share, demand, place, state_floats
from quantui.backends.cuda.plain import norm_gains, read
from quantui.backends.cuda.rewinding import Rewinder
from quantui.backends.cuda.selftest import kernel_problem
from quantui.backends.cuda.support import NOT_RUN_ON_HARDWARE, model_obstacle, usable_gpus
from quantui.backends.cuda.weights import Stack, StoredWeights
from quantui.backends.decoder import MOST_DRAFTED, Logits, Step, check_steps
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.in_torch import kernel_linears
from quantui.backends.slab_linear import SlabLinear
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.progress import OnStep
from quantui.core.scheme import GROUP_SIZES, IntScheme
from quantui.formats.reader import Checkpoint
from quantui.hardware.devices import describe_failure
from quantui.hardware.gpu import probe_gpus
from quantui.models import graph as operations
from quantui.models.graph import Graph
from quantui.models.registry import running_spec

log = logging.getLogger(__name__)

_SMALLEST = IntScheme(4, max(GROUP_SIZES))  # In VRAM.


class CudaDecoder:
    general_path = ""

    def __init__(self, graph: Graph, weights: StoredWeights, shares: Sequence[Share], on_step: OnStep) -> None:
        def on_block(done: int) -> None:
            on_step(done, block_count(graph) + 1)

        norm, (self._last_row,), *_ = graph.nodes[-1]
        assert isinstance(norm, operations.Norm)
        self._device = torch.device(shares[-1].device)
        self._norm = Norm(norm_gains(norm, weights).to(self._device), norm.epsilon)
        self._head, self._logit_cap = TritonLinear(Stack([weights.head(graph)], [None]), self._device), graph.logit_cap
        self._tables, self._vocab, self._context = weights.tables(graph), graph.head.shape[0], weights.context
        self._placer = Placer()
        self._rewinder = Rewinder(self._restore) if any(map(state_floats, graph.nodes)) else None
        self.most_drafted = 0 if self._rewinder else MOST_DRAFTED
        self.stages: list[CpuStage | GpuStage] = []
        for share, end in zip(shares, accumulate(share.blocks for share in shares), strict=True):
            device, part = torch.device(share.device), Part(graph, range(end - share.blocks, end))
            if share.device == CPU:
                self.stages.append(CpuStage(part, weights, kernel_linears(device) or SlabLinear, on_block))
            else:
                self.stages.append(GpuStage(part, weights, device, KernelChooser(Recorder(device)), on_block))

    @torch.no_grad()
    def forward(self, steps: Sequence[Step]) -> Logits:
        check_steps(steps, self._context, self._vocab, self._head.columns)
        ends = np.cumsum([len(step.tokens) for step in steps])
        rows = [row for step, end in zip(steps, ends, strict=True) for row in range(end - step.outputs, end)]
        with _explaining_full_gpu():
            hidden = self._rewinder.run(steps, self._advance) if self._rewinder else self._advance(steps)
            with torch.cuda.device(self._device):
                logits = self._head.forward(hidden if len(rows) == len(hidden) else hidden[rows], self._norm)
                if cap := self._logit_cap:
                    logits.div_(cap).tanh_().mul_(cap)
                # Not blocking pins the memory, which is faster. torch never frees it, so a long text does without.
                logits = logits.to("cpu", non_blocking=len(rows) < PROMPT_CHUNK)
                torch.cuda.synchronize()
                return logits.numpy()

    def rescore(self, row: int, tokens: Sequence[int]) -> None:
        """The head is not rounded."""

    def reusable(self, slot: int, position: int) -> int:
        return self._rewinder.reusable(slot, position) if self._rewinder else position

    def copy(self, source: int, target: int, position: int) -> None:
        self.release(target)
        with _explaining_full_gpu():
            for stage in self.stages:
                stage.copy(source, target)
        self._placer.copy(source, target)
        if self._rewinder:
            self._rewinder.copy(source, target)

    def bookmark(self, slot: int) -> None:
        if self._rewinder:
            with _explaining_full_gpu():
                for stage in self.stages:
                    stage.bookmark(slot)
            self._rewinder.bookmark(slot)

    def release(self, slot: int) -> None:
        for stage in self.stages:
            stage.release(slot)
        self._placer.release(slot)
        if self._rewinder:
            self._rewinder.release(slot)

    def _restore(self, slot: int) -> None:
        for stage in self.stages:
            stage.restore(slot)

    def _advance(self, steps: Sequence[Step]) -> Tensor:
        """What the final norm reads."""
        tokens = [token for step in steps for token in step.tokens]
        rows = {number: table(tokens) for number, table in self._tables.items()}
        placed = [each for step in steps for each in self._placer.place(step)]
        for stage in self.stages:
            rows |= stage.run(rows, steps, placed)
        return read(rows, self._last_row)


@contextmanager
def _explaining_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        less = remedy(command="the context or the batch size", page="Longest conversation in Chat settings")
        raise QuantUIError(f"The GPU ran out of memory. Close other programs that use it, or lower {less}.") from None


def open_cuda(checkpoint: Checkpoint, context: int, threads: int, on_step: OnStep) -> CudaDecoder | str:
    """The decoder, or why this machine's GPUs cannot run this model."""
    spec = running_spec(checkpoint.source)
    if obstacle := model_obstacle(spec, context):
        return obstacle
    graph = spec.graph
    assert isinstance(graph, Graph)
    torch.set_num_threads(threads)
    torch.cuda.empty_cache()  # The driver counts what torch keeps for reuse as taken.
    weights = StoredWeights(checkpoint, context, spec.tied)
    gpus, needs = usable_gpus(probe_gpus()[0]), demand(graph, lambda weight, columns: _SMALLEST, context)
    # To learn the real schemes means to read every linear, which a huge mixture is spared.
    if needs.spills or place(needs, gpus)[-1].device != CPU:
        needs = demand(graph, weights.scheme, context)
    shares = place(needs, gpus)
    if shares[-1].device == CPU:
        return needs.shortage
    for share in shares:
        if share.device != CPU and (problem := kernel_problem(torch.device(share.device))):
            return problem
    log.log(logging.WARNING if shares[0].device == CPU else logging.INFO, "Placed %s.", ", ".join(map(str, shares)))
    log.info(NOT_RUN_ON_HARDWARE)
    try:
        opened = _agreeing(CudaDecoder(graph, weights, shares, on_step), graph, weights)
    except Exception as error:  # Triton, its C compiler and the driver each fail in their own way.
        opened = f"Loading onto the GPU failed. {describe_failure(error)}"
    if isinstance(opened, str):
        torch.cuda.empty_cache()
    else:
        on_step(spec.blocks + 1, spec.blocks + 1)
    return opened


def _agreeing(decoder: CudaDecoder, graph: Graph, weights: StoredWeights) -> CudaDecoder | str:
    """Also compiles each kernel and takes the cache, while a failure can still be answered with another backend."""
    replays = [count for count in TOKENS_FOR_EACH_KERNEL if count == 1]  # A second decoding step runs as a graph.
    steps = trial_steps([*TOKENS_FOR_EACH_KERNEL, *replays], weights.context, graph.head.shape[0])
    logits = np.concatenate([decoder.forward([step]) for step in steps])
    return disagreement(graph, weights, steps, logits) or decoder
