"""Where the marks of the Compare tab's plots go, as percentages of their width and height."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantui.evaluation.compared import Compared, Figures
from quantui.results.axes import Position, SizeAgainstKl, Ticks, round_numbers
from quantui.web.result_plots import label_places

_SCORE_MARGIN = 0.03
_TICKS = 6
_WHISKER_STEP = 4


@dataclass(frozen=True)
class Mark:
    model: Figures
    x: float
    y: float
    label: Position | None
    whisker: tuple[float, float] | None = None
    """The top and the bottom of its interval."""


@dataclass(frozen=True)
class Plot:
    marks: list[Mark]
    x_ticks: Ticks
    y_ticks: Ticks


def size_against_score(found: Compared) -> Plot | None:
    scored = [(model, model.task_score or 0.0, each) for model in found.everyone if (each := model.task_interval)]
    if len(scored) < 2:
        return None
    low = max(0.0, min(interval[0] for _, _, interval in scored) - _SCORE_MARGIN)
    high = min(1.0, max(interval[1] for _, _, interval in scored) + _SCORE_MARGIN)

    def y(score: float) -> float:
        return 100 * (high - score) / (high - low)

    sizes = SizeAgainstKl([(model.size_bytes, 1.0) for model, _, _ in scored])
    dots = [(x, y(score)) for (x, _), (_, score, _) in zip(sizes.dots, scored, strict=True)]
    whiskers = [(y(top), y(bottom)) for _, _, (bottom, top) in scored]
    places = label_places(dots, _along(dots, whiskers))
    marks = [Mark(each[0], *dot, *rest) for each, dot, *rest in zip(scored, dots, places, whiskers, strict=True)]
    return Plot(marks, sizes.x_ticks, [(y(score), f"{100 * score:.3g}%") for score in round_numbers(low, high, _TICKS)])


def size_against_kl(found: Compared) -> Plot | None:
    """Without the original, whose KL of 0 has no place on a log scale."""
    scored = [model for model in found.models if model.kl is not None]
    if len(scored) < 2:
        return None
    axes = SizeAgainstKl([(model.size_bytes, model.kl or 0.0) for model in scored])
    marks = [Mark(model, *dot, at) for model, dot, at in zip(scored, axes.dots, label_places(axes.dots), strict=True)]
    return Plot(marks, axes.x_ticks, axes.y_ticks)


def _along(dots: Sequence[Position], whiskers: Sequence[tuple[float, float]]) -> list[Position]:
    spans = zip(dots, whiskers, strict=True)
    return [(x, y) for (x, _), (top, bottom) in spans for y in range(int(top), int(bottom) + 1, _WHISKER_STEP)]
