"""The card's plot of size against KL. It is a file of its own, which the card shows as an image."""

import html
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from quantui.core.atomic_files import atomic_write
from quantui.results.axes import Position, SizeAgainstKl
from quantui.results.record import Record, Report, Size

PLOT_FILE = "size-against-kl.svg"

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 696, 52, 360
_LETTER, _LINE, _DOT = 10, 18, 5  # A label's widest letter, its height and a dot's radius.
_INK, _MUTED, _RULE, _ACCENT = "#1f2933", "#52606d", "#e4e7eb", "#2563eb"


def plotted(record: Record) -> list[tuple[Size, Report]]:
    """The sizes that were scored on the commonest text, smallest first, if there are two or more."""
    scored = [(size, size.report) for size in sorted(record.sizes, key=lambda size: size.size_bytes) if size.report]
    texts = [(report.text, report.tokens) for _, report in scored]
    alike = [each for each, text in zip(scored, texts, strict=True) if text == max(texts, key=texts.count)]
    return alike if alike[1:] else []


def write_plot(folder: Path, record: Record) -> None:
    if plot := plot_file(record):
        with atomic_write(folder / PLOT_FILE) as file:
            file.write(plot)
    elif record.sizes:
        (folder / PLOT_FILE).unlink(missing_ok=True)


def plot_file(record: Record) -> bytes:
    """Empty if there is nothing to compare. It has its own background, since the Hub's page may be dark."""
    if not (marks := plotted(record)):
        return b""
    axes = SizeAgainstKl([(size.size_bytes, report.kl) for size, report in marks], scale=2)
    dots, names = [(_x(x), _y(y)) for x, y in axes.dots], [size.name for size, _ in marks]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in dots)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
        ' role="img" font-family="system-ui, sans-serif" font-size="13">',
        "<title>Size against KL</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="8" fill="#fff"/>',
        _text(_LEFT, 28, "Size against KL", "start", _INK, 'font-size="16" font-weight="600"'),
        _text(_RIGHT, 28, "Down and left is better", "end"),
        *_frame(axes),
        f'<polyline points="{path}" fill="none" stroke="{_ACCENT}" stroke-opacity="0.45" stroke-width="2"/>',
    ]
    for (x, y), name, place in zip(dots, names, _label_places(dots, names), strict=True):
        edge = min(max(x, place[0] - _half_width(name)), place[0] + _half_width(name)), place[1]
        if math.dist((x, y), edge) > 1.5 * _LINE:
            parts.append(_line((x, y), edge, _MUTED))
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{_DOT}" fill="{_ACCENT}"/>')
        parts.append(_text(place[0], place[1] + 4, name, "middle", _INK))
    return "\n".join([*parts, "</svg>\n"]).encode()


def _frame(axes: SizeAgainstKl) -> Iterator[str]:
    for y, label in axes.y_ticks:
        yield _line((_LEFT, _y(y)), (_RIGHT, _y(y)), _RULE)
        yield _text(_LEFT - 8, _y(y) + 4, label, "end")
    yield _line((_LEFT, _BOTTOM), (_RIGHT, _BOTTOM), _MUTED)
    for x, label in axes.x_ticks:
        yield _line((_x(x), _BOTTOM), (_x(x), _BOTTOM + 5), _MUTED)
        yield _text(_x(x), _BOTTOM + 20, label)
    yield _text(_x(50), _HEIGHT - 16, "File size")
    yield _text(-_y(50), 20, "KL from the original (log scale)", more='transform="rotate(-90)"')


def _label_places(dots: Sequence[Position], names: Sequence[str]) -> Iterator[Position]:
    """The middle of each label: as near as there is room to the upper right of its dot, which the curve leaves free."""
    taken = [(x, y, _DOT + 1.0, _DOT + 1.0) for x, y in dots]
    for (x, y), name in zip(dots, names, strict=True):
        wide, high = _half_width(name), _LINE / 2
        wanted = x + wide + 2, y - _LINE
        places = product(range(_LEFT + wide, _WIDTH - wide, 4), range(_TOP, _BOTTOM - _LINE // 2, 4))
        free = (
            (at, level)
            for at, level in sorted(places, key=partial(math.dist, wanted))
            if all(abs(at - x) >= wide + w or abs(level - y) >= high + h for x, y, w, h in taken)
        )
        place = next(free, wanted)
        taken.append((place[0], place[1], wide, high))
        yield place


def _half_width(name: str) -> int:
    return _LETTER * len(name) // 2


def _x(percent: float) -> float:
    return _LEFT + (_RIGHT - _LEFT) * percent / 100


def _y(percent: float) -> float:
    return _TOP + (_BOTTOM - _TOP) * percent / 100


def _line(start: Position, end: Position, colour: str) -> str:
    return f'<path d="M{start[0]:.1f} {start[1]:.1f}L{end[0]:.1f} {end[1]:.1f}" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = _MUTED, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}" {more}>{html.escape(text)}</text>'
