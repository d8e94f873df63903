"""The output head, on the native kernels."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantui.backends.cached_packing import CachedPacker
from quantui.backends.decoder import Logits
from quantui.backends.footprint import head_scheme
from quantui.backends.kernels import Kernels
from quantui.backends.library import Head, Table
from quantui.backends.native_weights import native_linear
from quantui.core.scheme import IntScheme
from quantui.formats.reader import Checkpoint
from quantui.models.running_types import native_bytes
from quantui.models.tensors import read_tensor

_SAMPLE_RUNS, _SAMPLE_ROWS = 8, 64
_LARGEST_SPREAD = 4.0
_WORTHWHILE_SHARE = 0.8


class OutputHead:
    """Beside quantized blocks, a rounded copy scores every token, and the exact rows then rescore the likeliest."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        packer: CachedPacker,
        kernels: Kernels,
        module: str,
        shape: tuple[int, int],
        block_bits: int | None,
        final_norm: Tensor,
    ) -> None:
        """`block_bits` is None for a float model. `final_norm` is the gain on each channel of the head's input."""
        self.vocab, hidden = shape
        self._packer, self._kernels = packer, kernels  # The packer owns the memory.
        self._states = np.empty((0, hidden), np.float32)
        scheme = head_scheme(block_bits) if block_bits else None
        if scheme is None or not _copy_pays(checkpoint, module, shape, scheme):
            self._head = Head(packer.named(module, shape, lambda: (native_linear(checkpoint, module, shape), None)))
        else:
            exact = read_table(checkpoint, packer, module, shape)
            self._head = packer.named_head(
                module, shape, exact, scheme, lambda: _basis(checkpoint, module, self.vocab, final_norm)
            )

    def logits(self, states: NDArray[np.float32]) -> Logits:
        """[tokens, hidden] to [tokens, vocabulary]."""
        if states.shape[1:] != (self._head.matrix.columns,):
            raise ValueError(f"States of shape {list(states.shape)} do not suit {self._head.matrix.columns} columns.")
        self._states = states = np.ascontiguousarray(states, np.float32)
        logits = np.empty((len(states), self.vocab), np.float32)
        if len(states):
            self._kernels.call("score", self._head, states.ctypes.data, len(states), logits.ctypes.data)
        return logits

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits | None:
        """The exact logits of `tokens` in a row that `logits` last gave, or None if the head is not rounded."""
        if not all(0 <= token < self.vocab for token in tokens):
            raise ValueError("A token lies outside the vocabulary.")
        if not self._head.centre:
            return None
        state, exact = self._states[row], np.empty(len(tokens), np.float32)
        ids = (ctypes.c_int * len(tokens))(*tokens)
        self._kernels.call("rescore", self._head, state.ctypes.data, ids, len(ids), exact.ctypes.data)
        return exact


def read_table(checkpoint: Checkpoint, packer: CachedPacker, module: str, shape: tuple[int, int]) -> Table:
    """A quantized one stays so, and its rows are decoded as they are read."""
    name = f"{module}.weight"
    rows = (
        native_linear(checkpoint, module, shape) if checkpoint.encodes(name) else read_tensor(checkpoint, name, shape)
    )
    return packer.table(rows, checkpoint.place(name))


def _copy_pays(checkpoint: Checkpoint, module: str, shape: tuple[int, int], scheme: IntScheme) -> bool:
    """Whether a copy in this scheme would spare enough bytes, with the exact rows left in their file."""
    if kind := checkpoint.block_type(f"{module}.weight"):
        return scheme.nbytes(shape) <= _WORTHWHILE_SHARE * native_bytes(kind, shape[0] * shape[1])
    return shape[1] % scheme.group_size == 0 and not checkpoint.encodes(f"{module}.weight")


def _basis(checkpoint: Checkpoint, module: str, vocab: int, final_norm: Tensor) -> tuple[Tensor, Tensor]:
    """What all rows share, and column scales that give finer steps to the channels that the final norm amplifies."""
    runs = torch.arange(vocab).tensor_split(_SAMPLE_RUNS)  # Scattered rows would bring most of a file into memory.
    sample = checkpoint.rows(module, torch.cat([run[len(run) // 2 :][:_SAMPLE_ROWS] for run in runs]))
    centre = sample.mean(0)
    spread = (final_norm.float().abs() / (sample - centre).square().mean(0).sqrt()).sqrt()
    return centre, (spread / spread.nanmedian()).nan_to_num(1.0).clamp(1 / _LARGEST_SPREAD, _LARGEST_SPREAD)
