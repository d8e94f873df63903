"""The `cuda` backend: a model's blocks in stages, each on the device that the placement gives it."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from quantui.backends.cuda.agreement import disagreement, trial_steps
from quantui.backends.cuda.blocks import Block, BlockReader
from quantui.backends.cuda.cpu_stage import CpuStage
from quantui.backends.cuda.gpu_stage import GpuStage
from quantui.backends.cuda.graphs import Recorder
from quantui.backends.cuda.int4 import KernelChooser
from quantui.backends.cuda.linear import TOKENS_FOR_EACH_KERNEL, Norm, TritonLinear
from quantui.backends.cuda.selftest import kernel_problem
from quantui.backends.cuda.support import NOT_RUN_ON_HARDWARE, model_obstacle, usable_gpus
from quantui.backends.decoder import MOST_DRAFTED, Logits, Step, check_steps
from quantui.backends.in_torch import kernel_linears
from quantui.backends.placement import CPU, Share, place
from quantui.backends.slab_linear import SlabLinear
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.progress import OnStep
from quantui.core.units import format_size
from quantui.formats.reader import Checkpoint
from quantui.hardware.devices import describe_failure
from quantui.hardware.gpu import probe_gpus
from quantui.models.registry import model_spec

log = logging.getLogger(__name__)


class CudaDecoder:
    most_drafted, general_path = MOST_DRAFTED, ""

    def __init__(self, reader: BlockReader, shares: Sequence[Share], on_step: OnStep) -> None:
        geometry, total = reader.geometry(), reader.shape.blocks
        indices = iter(range(total))

        def blocks(share: Share) -> Iterator[Block]:
            for _, index in zip(range(share.blocks), indices, strict=False):
                yield reader.block(index)
                on_step(index + 1, total + 1)

        self._device = torch.device(shares[-1].device)
        self._norm = Norm(reader.final_norm().to(self._device), geometry.epsilon)
        self._head = TritonLinear(reader.head(), self._device)
        self._embed, self._vocab, self._context = reader.embeddings(), reader.shape.vocab, len(geometry.rotations)
        self.stages: list[CpuStage | GpuStage] = []
        for share in shares:
            device = torch.device(share.device)
            if share.device == CPU:
                self.stages.append(CpuStage(blocks(share), geometry, kernel_linears(device) or SlabLinear))
            else:
                self.stages.append(GpuStage(blocks(share), geometry, device, KernelChooser(Recorder(device))))

    @torch.no_grad()
    def forward(self, steps: Sequence[Step]) -> Logits:
        check_steps(steps, self._context, self._vocab)
        ends = np.cumsum([len(step.tokens) for step in steps])
        rows = [row for step, end in zip(steps, ends, strict=True) for row in range(end - step.outputs, end)]
        hidden = self._embed([token for step in steps for token in step.tokens])
        try:
            for stage in self.stages:
                # By way of the host, since on some boards a copy between two GPUs silently gives nonsense.
                hidden = stage.run(hidden.cpu(), steps)
            with torch.cuda.device(self._device):
                hidden = (hidden if len(rows) == len(hidden) else hidden[rows]).to(self._device)
                return self._head.forward_normed(hidden, self._norm).cpu().numpy()
        except torch.OutOfMemoryError:
            less = remedy(command="the context or the batch size", page="Longest conversation in Chat settings")
            raise QuantUIError(
                f"The GPU ran out of memory. Close other programs that use it, or lower {less}."
            ) from None

    def rescore(self, row: int, tokens: Sequence[int]) -> None:
        """The head is not rounded."""

    def reusable(self, slot: int, position: int) -> int:
        return position

    def release(self, slot: int) -> None:
        for stage in self.stages:
            stage.release(slot)


def open_cuda(checkpoint: Checkpoint, context: int, threads: int, on_step: OnStep) -> CudaDecoder | str:
    """The decoder, or why this machine's GPUs cannot run this model."""
    if obstacle := model_obstacle(model_spec(checkpoint.source), checkpoint.config):
        return obstacle
    torch.set_num_threads(threads)
    torch.cuda.empty_cache()  # The driver counts what torch keeps for reuse as taken.
    reader = BlockReader(checkpoint, context)
    needs = reader.demand()
    shares = place(needs, usable_gpus(probe_gpus()[0]))
    if shares[-1].device == CPU:
        return f"No GPU has the {format_size(needs.least)} free that one block and the output head take."
    for share in shares:
        if share.device != CPU and (problem := kernel_problem(torch.device(share.device))):
            return problem
    log.log(logging.WARNING if shares[0].device == CPU else logging.INFO, "Placed %s.", ", ".join(map(str, shares)))
    log.info(NOT_RUN_ON_HARDWARE)
    try:
        opened = _agreeing(CudaDecoder(reader, shares, on_step), reader, context)
    except Exception as error:  # Triton, its C compiler and the driver each fail in their own way.
        opened = f"Loading onto the GPU failed. {describe_failure(error)}"
    if isinstance(opened, str):
        torch.cuda.empty_cache()
    else:
        on_step(reader.shape.blocks + 1, reader.shape.blocks + 1)
    return opened


def _agreeing(decoder: CudaDecoder, reader: BlockReader, context: int) -> CudaDecoder | str:
    """Also compiles each kernel and takes the cache, while a failure can still be answered with another backend."""
    replays = [count for count in TOKENS_FOR_EACH_KERNEL if count == 1]  # A second decoding step runs as a graph.
    steps = trial_steps([*TOKENS_FOR_EACH_KERNEL, *replays], context, reader.shape.vocab)
    return disagreement(reader, steps, np.concatenate([decoder.forward([step]) for step in steps])) or decoder
