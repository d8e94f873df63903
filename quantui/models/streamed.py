"""A model that is never in memory whole: a branch or a block at a time is filled from disk."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.weights import QuantizedWeight, rows_of
from quantui.formats.reader import Checkpoint
from quantui.hardware.devices import moved
from quantui.models.branches import Branches
from quantui.models.branches import LoadedBranch as LoadedBranch
from quantui.models.layout import BRANCHES, WHOLE, Branch
from quantui.models.spec import model_spec, structure_of
from quantui.models.whole_blocks import WholeBlocks

HEAD_SLICE_ELEMENTS = 1 << 22


class StreamedModel:
    def __init__(self, checkpoint: Checkpoint, length: int, device: torch.device) -> None:
        """Ready to run windows of `length` tokens. No weights are read yet."""
        self.checkpoint, self.length, self.device = checkpoint, length, device
        self.architecture = model_spec(checkpoint.source)
        self.retry_on_oom: Callable[..., Any] = operator.call
        """Runs each load. Whoever keeps other things on the GPU sets it, to make way if it must."""
        self._head: QuantizedWeight | Tensor | None = None
        self._parts: Branches | WholeBlocks
        if self.architecture.in_branches:
            self._parts = Branches(checkpoint, length, device)
        else:
            self._parts = WholeBlocks(checkpoint, structure_of(checkpoint.source), device)

    def embed(self, tokens: Tensor) -> Tensor:
        if tokens.max() >= self.architecture.vocab:
            raise QuantUIError(
                f"The tokenizer gives token {int(tokens.max())}, but {self.checkpoint.name} has only "
                f"{self.architecture.vocab}. Put the model's own tokenizer files beside its weights."
            )
        return self.retry_on_oom(lambda: self._parts.embed(tokens))

    def layouts(self, index: int) -> tuple[Branch, ...]:
        """The parts of a block that are loaded one after another."""
        return BRANCHES if self.architecture.in_branches else (WHOLE,)

    def branch(self, index: int, layout: Branch) -> Any:
        """A `LoadedBranch` or, for `WHOLE`, a `LoadedBlock`."""
        self._head = None
        return self.retry_on_oom(lambda: self._parts.load(index, layout))

    def final_norm(self) -> Callable[[Tensor], Tensor]:
        """Takes a batch from the last block to the head."""
        return self._parts.final_norm()

    def head_slices(self) -> Iterator[tuple[slice, Tensor]]:
        """The output head, some rows at a time: whole, it can outweigh a block many times over."""
        name = self._parts.head_module
        step = max(1, HEAD_SLICE_ELEMENTS // self.architecture.hidden)
        if self.device.type != "cpu" and self._head is None:
            # It takes a branch's place on the GPU, or it would cross the bus again for every few tokens.
            self._head = self.retry_on_oom(lambda: moved(self.checkpoint.linear(name), self.device))
        for start in range(0, self.architecture.vocab, step):
            rows = slice(start, min(start + step, self.architecture.vocab))
            # Mapped afresh, so that the rows already read leave memory.
            yield rows, self.checkpoint.rows(name, rows) if self._head is None else rows_of(self._head, rows)

    def logits(self, normed: Tensor) -> Tensor:
        logits = normed.new_empty(len(normed), self.architecture.vocab)
        for rows, head in self.head_slices():
            logits[:, rows] = normed @ head.T
        return self._parts.after_head(logits)
