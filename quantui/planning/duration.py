"""How long a job takes: its arithmetic, over the speed that this CPU shows in a short test."""

import functools
import time
from dataclasses import replace

import numpy as np

from quantui.families.architecture import Architecture
from quantui.families.layout import BRANCHES
from quantui.hardware.cpu import choose_threads
from quantui.methods.effort import EFFORTS, sensitivity_windows
from quantui.planning.footprint import REPORT_LENGTH, REPORT_WINDOWS
from quantui.recipe import Recipe
from quantui.tracker import ALLOCATING, PREPARING, QUANTIZING, SCORING, WEIGHING

# Work other than matrix products, in the multiply-adds that take as long. Found by profiling.
_START = 4e11
_PER_ACTIVATION = 90
_PER_WEIGHT_READ = 150
_PER_WEIGHT_ROUNDED = 900
_PER_WEIGHT_AND_GRID = {"gptq": 120, "awq": 250}
_PER_COLUMN = 5e5
_KERNEL_COST = 0.6  # Of a multiply-add on the integer kernels.
_SHARE_OF_TESTED_RATE = 0.75
_TEST_SIZE, _TEST_SECONDS = 768, 0.4


@functools.cache
def multiply_rate() -> float:
    """float32 multiply-adds a second, on the default number of threads."""
    matrix = np.ones((_TEST_SIZE, _TEST_SIZE), np.float32)
    times = [time.perf_counter()]
    while times[-1] - times[0] < _TEST_SECONDS:
        matrix @ matrix
        times.append(time.perf_counter())
    return _TEST_SIZE**3 * (len(times) - 1) / (times[-1] - times[0])  # A CPU quota shows only in the total.


def stage_seconds(
    architecture: Architecture, recipe: Recipe, threads: int, allocates: bool, report: bool
) -> dict[str, float]:
    work = {PREPARING: _START, QUANTIZING: architecture.blocks * _block(architecture, recipe)}
    measured = sensitivity_windows(recipe, recipe.samples) * recipe.length
    if measured:
        # Up, up again to rebuild the graph, and down.
        work[WEIGHING] = 3.3 * _whole_pass(architecture, measured, recipe.length)
    if allocates:
        trial = architecture.blocks * _block(architecture, replace(recipe, effort="fast"))
        work[ALLOCATING] = trial + 3 * _whole_pass(architecture, measured, recipe.length)
    if report:
        work[SCORING] = 2 * _whole_pass(architecture, REPORT_WINDOWS * REPORT_LENGTH, REPORT_LENGTH)
    rate = _SHARE_OF_TESTED_RATE * multiply_rate() * min(1.0, threads / choose_threads(None))
    return {stage: amount / rate for stage, amount in work.items()}


def _weights(architecture: Architecture) -> int:
    return sum(rows * columns for rows, columns in architecture.block_shapes().values())


def _forward(architecture: Architecture, length: int) -> float:
    """One token through one block."""
    attention = 2 * architecture.heads * architecture.head_dim * length
    return _weights(architecture) + attention + _PER_ACTIVATION * (architecture.hidden + architecture.intermediate)


def _whole_pass(architecture: Architecture, tokens: int, length: int) -> float:
    block = tokens * _forward(architecture, length) + _PER_WEIGHT_READ * _weights(architecture)
    return architecture.blocks * block + tokens * architecture.vocab * (architecture.hidden + 2 * _PER_ACTIVATION)


def _block(architecture: Architecture, recipe: Recipe) -> float:
    weights, tokens, effort = _weights(architecture), recipe.samples * recipe.length, EFFORTS[recipe.effort]
    work = weights * (_PER_WEIGHT_READ + _PER_WEIGHT_ROUNDED / 2)
    if recipe.method == "rtn":
        return work
    forward, shapes = _forward(architecture, recipe.length), architecture.block_shapes()
    work += (
        weights * (_PER_WEIGHT_ROUNDED + _PER_WEIGHT_AND_GRID[recipe.method] * effort.grids)
        + (tokens + 2 * recipe.length) * forward
    )
    corrected = recipe.method == "gptq" and effort.correct_drift
    work += corrected * tokens * forward
    if recipe.method == "gptq" and recipe.bits <= 4:
        work -= (1 - _KERNEL_COST) * tokens * weights
    for branch in BRANCHES:
        for linears in (branch.readers, (branch.writer,)):
            rows, columns = sum(shapes[name][0] for name in linears), shapes[linears[0]][1]
            work += 0.6 * tokens * columns**2
            if recipe.method == "awq":
                work += (2 * effort.exponents + 1) * min(rows, 512) * columns * (columns + _PER_WEIGHT_ROUNDED)
            else:
                work += columns**3 / 3 + rows * columns**2 + _PER_COLUMN * columns * effort.row_passes
            if corrected and linears is branch.readers:
                work += columns**2 * (tokens + rows + 2 * columns)
            elif corrected:
                work += rows * columns * (tokens + 3 * columns)
    return work
