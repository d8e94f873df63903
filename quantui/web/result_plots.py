"""Where the marks of the Models tab's plots go, as percentages, so that text keeps its size at any width."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from quantui.jobs.results import ListedModel
from quantui.results.axes import Position, SizeAgainstKl, Ticks, round_numbers
from quantui.results.record import PRIVATE_TEXT, Report

# The plot's height and its least width, in pixels. What is apart at that width is apart at any.
_WIDTH, _HEIGHT = 220, 200
_LABEL_WIDTH, _LABEL_HEIGHT, _DOT = 20, 20, 12

Positions = list[Position]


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
    marks = [(result, report.kl) for result, report in scored if (report.text, report.tokens) == text]
    axes = SizeAgainstKl([(result.size_bytes, kl) for result, kl in marks])
    points = [
        Point(result, x, y, label, best=not any(other_x <= x and other_y > y for other_x, other_y in axes.dots))
        for (result, _), (x, y), label in zip(marks, axes.dots, label_places(axes.dots), strict=True)
    ]
    return Scatter(sorted(points, key=lambda point: point.x), axes.x_ticks, axes.y_ticks, len(scored) - len(marks))


def label_places(dots: Positions, others: Sequence[Position] = ()) -> list[Position | None]:
    """For each dot, the nearest place that covers no dot, none of the `others` and no other label."""

    def clear_of(places: Positions, taken: Position, wide: float, high: float) -> Positions:
        x, y = taken
        return [at for at in places if abs(at[0] - x) * _WIDTH >= 100 * wide or abs(at[1] - y) * _HEIGHT >= 100 * high]

    free = list(product(map(float, range(4, 100, 2)), map(float, range(0, 97, 2))))
    for dot in (*dots, *others):
        free = clear_of(free, dot, (_LABEL_WIDTH + _DOT) / 2, (_LABEL_HEIGHT + _DOT) / 2)
    labels = []
    for dot in dots:
        labels.append(label := min(free, key=partial(math.dist, dot), default=None))
        free = clear_of(free, label, _LABEL_WIDTH, _LABEL_HEIGHT) if label else free
    return labels


def layer_axis(report: Report) -> tuple[float, Ticks]:
    """The error at the top of the plot of layers, and its ticks."""
    top = 1.1 * max((max(layer.own, layer.accumulated) for layer in report.layers), default=0) or 0.01
    return top, [(100 - 100 * error / top, f"{100 * error:.3g}%") for error in round_numbers(0, top)]
