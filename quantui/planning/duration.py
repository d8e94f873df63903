"""How long a job takes: its arithmetic, over the speed that this CPU shows in a short test."""

import functools
import time
from dataclasses import replace

import numpy as np

from quantui.core.tracker import ALLOCATING, PREPARING, QUANTIZING, SCORING, WEIGHING
from quantui.hardware.cpu import choose_threads
from quantui.methods.effort import EFFORTS, sensitivity_windows
from quantui.methods.recipe import Recipe
from quantui.models.block_sizes import BlockSize, block_sizes
from quantui.models.layout import BRANCHES
from quantui.models.spec import ModelSpec
from quantui.planning.footprint import REPORT_LENGTH, REPORT_WINDOWS

# Work other than matrix products, in the multiply-adds that take as long. Found by profiling.
_START = 4e11
_PER_ACTIVATION = 90
_PER_WEIGHT_READ = 150
_PER_WEIGHT_ROUNDED = 900
_PER_WEIGHT_AND_GRID = {"gptq": 120, "awq": 250}
_PER_COLUMN = 5e5
_FOLD_TRIALS = 8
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
    architecture: ModelSpec, recipe: Recipe, threads: int, allocates: bool, report: bool
) -> dict[str, float]:
    work = {PREPARING: _START, QUANTIZING: _blocks(architecture, recipe)}
    measured = sensitivity_windows(recipe, recipe.samples, architecture.in_branches) * recipe.length
    if measured and architecture.in_branches:
        # Up, up again to rebuild the graph, and down.
        work[WEIGHING] = 3.3 * _whole_pass(architecture, measured, recipe.length)
    if allocates:
        trial = _blocks(architecture, replace(recipe, effort="fast"))
        work[ALLOCATING] = trial + 3 * _whole_pass(architecture, measured, recipe.length)
    if report:
        work[SCORING] = 2 * _whole_pass(architecture, REPORT_WINDOWS * REPORT_LENGTH, REPORT_LENGTH)
    rate = _SHARE_OF_TESTED_RATE * multiply_rate() * min(1.0, threads / choose_threads(None))
    return {stage: amount / rate for stage, amount in work.items()}


def _weights(architecture: ModelSpec) -> int:
    return sum(rows * columns for rows, columns in architecture.block_shapes().values())


def _forward(architecture: ModelSpec, length: int) -> float:
    """One token through one block."""
    attention = 2 * architecture.heads * architecture.head_dim * length
    return _weights(architecture) + attention + _PER_ACTIVATION * (architecture.hidden + architecture.intermediate)


def _whole_pass(architecture: ModelSpec, tokens: int, length: int) -> float:
    if architecture.in_branches:
        block = tokens * _forward(architecture, length) + _PER_WEIGHT_READ * _weights(architecture)
        blocks = architecture.blocks * block
    else:  # Each window reads the experts anew.
        blocks = sum(
            tokens * _through(architecture, size, length)
            + _PER_WEIGHT_READ * (size.weights + tokens // length * size.experts * size.expert_weights)
            for size in block_sizes(architecture)
        )
    return blocks + tokens * architecture.vocab * (architecture.hidden + 2 * _PER_ACTIVATION)


def _blocks(architecture: ModelSpec, recipe: Recipe) -> float:
    if architecture.in_branches:
        return architecture.blocks * _block(architecture, recipe)
    return sum(_whole_block(architecture, size, recipe) for size in block_sizes(architecture))


def _through(architecture: ModelSpec, size: BlockSize, length: int) -> float:
    """One token through one whole block."""
    attention = 2 * architecture.heads * architecture.head_dim * length
    outputs = sum(rows for rows, _ in size.stages + size.experts_per_token * size.expert)
    return size.weights + size.experts_per_token * size.expert_weights + attention + _PER_ACTIVATION * outputs / 2


def _whole_block(architecture: ModelSpec, size: BlockSize, recipe: Recipe) -> float:
    tokens, effort = recipe.samples * recipe.length, EFFORTS[recipe.effort]
    weights = size.weights + size.experts * size.expert_weights
    work = weights * (_PER_WEIGHT_READ + _PER_WEIGHT_ROUNDED / 2)
    if recipe.method == "rtn":
        return work
    corrected = recipe.method == "gptq" and effort.correct_drift
    work += weights * (_PER_WEIGHT_ROUNDED + _PER_WEIGHT_AND_GRID[recipe.method] * effort.grids)
    routed = size.experts_per_token * size.expert_weights
    dense = _through(architecture, size, recipe.length) - routed
    # GPTQ runs the block up to each stage in turn, which is some two fifths of it on average, and then whole.
    passes = (1 + 0.4 * len(size.stages)) * (_KERNEL_COST + corrected) if recipe.method == "gptq" else 1
    work += dense * (tokens * passes + _FOLD_TRIALS * recipe.length) + routed * tokens * (1.7 + corrected)
    seen = [(tokens, 1, corrected, stage) for stage in size.stages]
    seen += [(tokens * size.experts_per_token, size.experts, False, stage) for stage in size.expert]
    for count, solves, drifts, (rows, columns) in seen:
        work += (0.6 + drifts) * count * columns**2 + drifts * columns**2 * (rows + 2 * columns)
        if recipe.method == "awq":
            work += solves * (2 * effort.exponents + 1) * min(rows, 512) * columns * (columns + _PER_WEIGHT_ROUNDED)
        else:
            work += solves * (columns**3 / 3 + rows * columns**2 / 2 + _PER_COLUMN * columns)
    return work


def _block(architecture: ModelSpec, recipe: Recipe) -> float:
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
