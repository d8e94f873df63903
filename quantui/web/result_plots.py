"""Where the marks of the Models tab's plots go, as percentages, so that text keeps its size at any width."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from quantui.core.units import format_size
from quantui.jobs.results import ListedModel
from quantui.results.record import PRIVATE_TEXT, Report

_SMALLEST_KL = 1e-4
# The plot's height and its least width, in pixels. What is apart at that width is apart at any.
_WIDTH, _HEIGHT = 220, 200
_LABEL_WIDTH, _LABEL_HEIGHT, _DOT = 20, 20, 12

Position = tuple[float, float]
Positions = list[Position]
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Point:
    result: ListedModel
    x: float
    y: float
    label: Position | None
    """The middle of its number. None if the plot has no room left for it."""
    best: bool
    """Whether no other is both smaller and closer to the original."""


@dataclass(frozen=True)
class Scatter:
    points: list[Point]
    x_ticks: Ticks
    y_ticks: Ticks
    left_out: int
    """Results that were scored on another text, whose KL cannot be compared."""


def size_against_kl(variants: Sequence[ListedModel]) -> Scatter | None:
    scored = [(result, result.report) for result in variants if result.report]
    # One text of another machine's cannot be told from the next.
    texts = Counter((report.text, report.tokens) for _, report in scored if report.text != PRIVATE_TEXT)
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

    dots = [(100 * (size - left) / (right - left), 100 * (high - log) / (high - low)) for _, size, log in marks]
    points = [
        Point(result, *dot, label, best=not any(other <= size and other_log < log for _, other, other_log in marks))
        for (result, size, log), dot, label in zip(marks, dots, _labels(dots), strict=True)
    ]
    kls = [digit * 10.0**power for power in range(-4, 3) for digit in ((1, 2, 5) if high - low < 2.2 else (1,))]
    return Scatter(
        sorted(points, key=lambda point: point.x),
        [(100 * (size - left) / (right - left), format_size(size)) for size in _round_numbers(left, right)],
        [(100 * (high - math.log10(kl)) / (high - low), f"{kl:g}") for kl in kls if low <= math.log10(kl) <= high],
        len(scored) - len(marks),
    )


def _labels(dots: Positions) -> list[Position | None]:
    """For each dot, the nearest place that covers no dot and no other label."""

    def clear_of(places: Positions, taken: Position, wide: float, high: float) -> Positions:
        x, y = taken
        return [at for at in places if abs(at[0] - x) * _WIDTH >= 100 * wide or abs(at[1] - y) * _HEIGHT >= 100 * high]

    free = list(product(map(float, range(4, 100, 2)), map(float, range(0, 97, 2))))
    for dot in dots:
        free = clear_of(free, dot, (_LABEL_WIDTH + _DOT) / 2, (_LABEL_HEIGHT + _DOT) / 2)
    labels = []
    for dot in dots:
        labels.append(label := min(free, key=partial(math.dist, dot), default=None))
        free = clear_of(free, label, _LABEL_WIDTH, _LABEL_HEIGHT) if label else free
    return labels


def layer_axis(report: Report) -> tuple[float, Ticks]:
    """The error at the top of the plot of layers, and its ticks."""
    top = 1.1 * max((max(layer.own, layer.accumulated) for layer in report.layers), default=0) or 0.01
    return top, [(100 - 100 * error / top, f"{100 * error:.3g}%") for error in _round_numbers(0, top)]


def _round_numbers(low: float, high: float) -> list[float]:
    """Two to four of them, evenly spaced."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) < 4)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
