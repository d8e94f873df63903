"""Where the marks of the Models tab's plots go, as percentages, so that text keeps its size at any width."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from quantui.jobs.results import Result
from quantui.quality.record import Report
from quantui.units import format_size

_SMALLEST_KL = 1e-4
_LABEL_HEIGHT, _LABEL_WIDTH = 8.0, 36.0

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Point:
    result: Result
    x: float
    y: float
    label_y: float
    best: bool
    """Whether no other is both smaller and closer to the original."""


@dataclass(frozen=True)
class Scatter:
    points: list[Point]
    x_ticks: Ticks
    y_ticks: Ticks
    left_out: int
    """Results that were scored on another text, whose KL cannot be compared."""


def size_against_kl(variants: Sequence[Result]) -> Scatter | None:
    scored = [(result, result.report) for result in variants if result.report]
    texts = Counter((report.text, report.tokens) for _, report in scored)
    if not texts or max(texts.values()) < 2:
        return None
    [(text, _)] = texts.most_common(1)
    marks = [
        (result, result.size_bytes, math.log10(max(report.kl, _SMALLEST_KL)))
        for result, report in scored
        if (report.text, report.tokens) == text
    ]
    _, sizes, logs = zip(*marks, strict=True)
    margin = max(0.12 * (max(sizes) - min(sizes)), 0.04 * max(sizes), 1)
    left, right = max(0, min(sizes) - margin), max(sizes) + margin
    low, high = min(logs) - 0.25, max(logs) + 0.25

    points: list[Point] = []
    for result, size, log in sorted(marks, key=lambda mark: -mark[2]):
        x, y = 100 * (size - left) / (right - left), 100 * (high - log) / (high - low)
        above = (point.label_y + _LABEL_HEIGHT for point in points if abs(point.x - x) < _LABEL_WIDTH)
        best = not any(other <= size and other_log < log for _, other, other_log in marks)
        points.append(Point(result, x, y, max([y, *above]), best))
    kls = [digit * 10.0**power for power in range(-4, 3) for digit in ((1, 2, 5) if high - low < 2.2 else (1,))]
    return Scatter(
        sorted(points, key=lambda point: point.x),
        [(100 * (size - left) / (right - left), format_size(size)) for size in _round_numbers(left, right)],
        [(100 * (high - math.log10(kl)) / (high - low), f"{kl:g}") for kl in kls if low <= math.log10(kl) <= high],
        len(scored) - len(marks),
    )


def layer_axis(report: Report) -> tuple[float, Ticks]:
    """The error at the top of the plot of layers, and its ticks."""
    top = 1.1 * max((max(layer.own, layer.accumulated) for layer in report.layers), default=0) or 0.01
    return top, [(100 - 100 * error / top, f"{100 * error:.3g}%") for error in _round_numbers(0, top)]


def _round_numbers(low: float, high: float) -> list[float]:
    """Two to four of them, evenly spaced."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) < 4)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
