"""Shares a size target among the linears."""

import heapq
from collections.abc import Callable, Mapping, Sequence

from quantui.core.scheme import STORED_WIDTHS

Linears = tuple[str, ...]
"""Linears that servers fuse, and so must have one width."""

# The squared error of the best uniform grid on normally distributed weights, by width.
_ERROR = {2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.00349, 6: 0.00104, 8: 0.0000877}


def allocate(
    losses: Mapping[Linears, float],
    size: Callable[[Linears, int], int],
    budget: int,
    choices: Sequence[int] = STORED_WIDTHS,
) -> dict[str, int]:
    """Each linear's width. `losses` were all measured at one width; `size` gives a set's bytes at any.

    Everything starts at the narrowest width, and the widening that saves the most loss per byte goes first.
    """
    widths = dict.fromkeys(losses, choices[0])
    budget -= sum(size(linears, bits) for linears, bits in widths.items())
    queue: list[tuple[float, int, int, Linears]] = []

    def offer(linears: Linears) -> None:
        bits = widths[linears]
        if wider := next((width for width in choices if width > bits), None):
            cost = size(linears, wider) - size(linears, bits)
            heapq.heappush(queue, (-losses[linears] * (_ERROR[bits] - _ERROR[wider]) / cost, wider, cost, linears))

    for linears in losses:
        offer(linears)
    while queue:
        _, wider, cost, linears = heapq.heappop(queue)
        if cost <= budget:
            budget -= cost
            widths[linears] = wider
            offer(linears)
    return {name: bits for linears, bits in widths.items() for name in linears}
