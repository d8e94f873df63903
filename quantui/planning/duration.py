"""How long a job takes: its arithmetic, over the speed that this CPU shows in a short test."""

import functools
import time

import numpy as np

from quantui.families.architecture import Architecture
from quantui.hardware.cpu import usable_cores
from quantui.methods.effort import EFFORTS
from quantui.planning.footprint import REPORT_LENGTH, REPORT_WINDOWS
from quantui.recipe import Recipe
from quantui.tracker import QUANTIZING, SCORING


@functools.cache
def multiply_rate() -> float:
    """float32 multiply-adds a second, on all usable cores."""
    matrix = np.ones((768, 768), np.float32)
    best = float("inf")
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - started)
    return 768**3 / best


def stage_seconds(architecture: Architecture, recipe: Recipe, threads: int, report: bool) -> dict[str, float]:
    weights = sum(rows * columns for rows, columns in architecture.linear_shapes().values())
    rate = 0.7 * multiply_rate() * min(1.0, threads / usable_cores())
    passes = (
        0
        if recipe.method == "rtn"
        else 3.3
        if recipe.method == "gptq" and EFFORTS[recipe.effort].correct_drift
        else 1.6
    )
    seconds = {QUANTIZING: weights * (passes * recipe.samples * recipe.length + 1000) / rate}
    if report:
        seconds[SCORING] = (
            2 * REPORT_WINDOWS * REPORT_LENGTH * (weights + architecture.vocab * architecture.hidden) / rate
        )
    return seconds
