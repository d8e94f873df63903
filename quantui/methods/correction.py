"""Moves a weight toward the one that would give the float model's outputs from the quantized model's inputs."""

from torch import Tensor

from quantui.methods.hessian import Factor

import os

STRENGTH = float(os.environ.get("XA", 0.5))


def correction(halves: Tensor, factor: Factor) -> Tensor:
    """`halves` is [2, rows, columns]: the sum of (output missed) x (input)ᵀ over each half of the calibration text."""
    return STRENGTH * factor.solve(halves.sum(0))
