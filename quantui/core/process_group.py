"""The processes that run one method in step, each on its own share of the calibration batches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

Solved = TypeVar("Solved")
Item = TypeVar("Item")


class ProcessGroup:
    """A group of one. In a larger one, every rank must make the same calls in the same order."""

    rank = 0
    size = 1

    def sum(self, *tensors: Tensor) -> None:
        """Replace each tensor, in place, with its sum over the ranks (an all-reduce). All get the very same bits."""

    def divide(self, tasks: Sequence[Callable[[], Solved]]) -> list[Solved]:
        """The ranks take the tasks in turn, and every rank gets all the results (an all-gather)."""
        return [task() for task in tasks]

    def retried(self, retry: Callable[[Callable[[], Solved]], Solved], work: Callable[[], Solved]) -> Solved:
        """`retry(work)`, where one rank may start `work` over without falling out of step."""
        return retry(work)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def span(self, count: int) -> slice:
        """This rank's share of `count` things, in one run. The runs are in rank order."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, own: Item) -> list[Item]:
        return self.divide([lambda: own] * self.size)

    def once(self, task: Callable[[], Solved]) -> Solved:
        """For what must be the same everywhere: unlike processors round differently."""
        return self.divide([task])[0]

    def agree(self, holds: bool) -> bool:
        return all(self.gather(holds))

    def by_rows(
        self, solve: Callable[[Tensor], Solved], join: Callable[[list[Solved]], Solved], rows: Tensor
    ) -> Solved:
        """`solve(rows)`, where no row's answer depends on another row."""
        if self.size == 1:
            return solve(rows)
        return join(self.divide([partial(solve, some) for some in rows.tensor_split(min(self.size, len(rows)))]))


SINGLE_PROCESS = ProcessGroup()
