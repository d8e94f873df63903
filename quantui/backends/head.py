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
from quantui.formats.reader import Checkpoint
from quantui.models.tensors import read_linear, read_tensor

_SAMPLE_RUNS, _SAMPLE_ROWS = 8, 64
_LARGEST_SPREAD = 4.0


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
        if scheme is None or hidden % scheme.group_size or checkpoint.encodes(f"{module}.weight"):
            self._head = Head(packer.named(module, shape, lambda: (read_linear(checkpoint, module, shape), None)))
        else:
            exact = read_table(checkpoint, packer, module, shape)
            self._head = packer.named_head(
                module, shape, exact, scheme, lambda: _basis(checkpoint.tensor(f"{module}.weight"), final_norm)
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
    return packer.table(read_tensor(checkpoint, f"{module}.weight", shape), checkpoint.place(f"{module}.weight"))


def _basis(head: Tensor, final_norm: Tensor) -> tuple[Tensor, Tensor]:
    """What all rows share, and column scales that give finer steps to the channels that the final norm amplifies."""
    runs = head.tensor_split(_SAMPLE_RUNS)  # Scattered rows would bring most of a mapped file into memory.
    sample = torch.cat([run[len(run) // 2 :][:_SAMPLE_ROWS] for run in runs]).float()
    centre = sample.mean(0)
    spread = (final_norm.float().abs() / (sample - centre).square().mean(0).sqrt()).sqrt()
    return centre, (spread / spread.nanmedian()).nan_to_num(1.0).clamp(1 / _LARGEST_SPREAD, _LARGEST_SPREAD)
