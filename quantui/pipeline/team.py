"""The processes that run one method in step, each on its own share of the calibration batches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

Solved = TypeVar("Solved")


class Team:
    """A team of one. In a larger one, every member must make the same calls in the same order."""

    rank = 0
    size = 1

    def sum(self, *tensors: Tensor) -> None:
        """Replace each tensor, in place, with its sum over the members."""

    def divide(self, tasks: Sequence[Callable[[], Solved]]) -> list[Solved]:
        """Each task is run by one member, and every member gets all the results."""
        return [task() for task in tasks]
