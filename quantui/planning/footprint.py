"""The memory and disk that a job takes, from the sizes of the arrays that it allocates."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantui.checkpoint.source import Source
from quantui.families.architecture import Architecture
from quantui.methods.effort import EFFORTS
from quantui.recipe import Recipe
from quantui.scheme import Scheme

REPORT_WINDOWS, REPORT_LENGTH = 8, 512
LOGIT_ROWS = 256
_BATCH_TOKENS = 1024
_IMPORT_BYTES = 480_000_000
_HEADER_BYTES_PER_TENSOR = 110


def windows_per_batch(architecture: Architecture, length: int) -> int:
    return max(1, _BATCH_TOKENS // length)


def linear_bytes(shape: tuple[int, int], scheme: Scheme, scale_bytes: int) -> int:
    """One quantized linear on disk."""
    rows, columns = shape
    groups = columns // scheme.group_size
    zeros = 0 if scheme.symmetric else groups * 4 * -(-rows * scheme.bits // 32) + _HEADER_BYTES_PER_TENSOR
    return rows * columns * scheme.bits // 8 + rows * groups * scale_bytes + zeros + 16 + 3 * _HEADER_BYTES_PER_TENSOR


def output_bytes(source: Source, architecture: Architecture, schemes: Mapping[str, Scheme]) -> int:
    """The result's weight files."""
    shapes = architecture.linear_shapes()
    kept = (tensor for name, tensor in source.tensors.items() if name.removesuffix(".weight") not in shapes)
    return sum(tensor.nbytes + _HEADER_BYTES_PER_TENSOR for tensor in kept) + sum(
        linear_bytes(shape, schemes[name], 2) for name, shape in shapes.items()
    )


@dataclass(frozen=True)
class Footprint:
    base: int
    """The process before it does any work."""
    working: int
    """One branch with its statistics, on the device that computes."""
    activations: int
    """The calibration activations, which may be in RAM or on disk."""


def job_footprint(architecture: Architecture, recipe: Recipe) -> Footprint:
    hidden, inner = architecture.hidden, architecture.intermediate
    tokens = recipe.samples * recipe.length
    corrected = recipe.method == "gptq" and EFFORTS[recipe.effort].correct_drift
    working = 4 * (6 * hidden * inner + 2 * inner**2 + 4 * hidden**2 + 4 * max(_BATCH_TOKENS, recipe.length) * inner)
    activations = 0 if recipe.method == "rtn" else 4 * tokens * (2 * hidden + inner if corrected else hidden)
    return Footprint(_IMPORT_BYTES, working, activations)
