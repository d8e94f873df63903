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
    world_size = 1

    def all_reduce(self, *tensors: Tensor) -> None:
        """Replace each tensor, in place, with its sum over the ranks. All get the very same bits."""

    def map(self, tasks: Sequence[Callable[[], Solved]]) -> list[Solved]:
        """The ranks take the tasks in turn, and every rank gets all the results.

        It also serves what must be the same everywhere, since unlike processors round differently.
        """
        return [task() for task in tasks]

    def retried(self, retry: Callable[[Callable[[], Solved]], Solved], work: Callable[[], Solved]) -> Solved:
        """`retry(work)`, where one rank may start `work` over without falling out of step."""
        return retry(work)

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.world_size]

    def shard_range(self, count: int) -> slice:
        """This rank's share of `count` things, in one run. The runs are in rank order."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_gather(self, own: Item) -> list[Item]:
        return self.map([lambda: own] * self.world_size)

    def agree(self, holds: bool) -> bool:
        return all(self.all_gather(holds))

    def map_rows(
        self, solve: Callable[[Tensor], Solved], join: Callable[[list[Solved]], Solved], rows: Tensor
    ) -> Solved:
        """`solve(rows)`, where no row's answer depends on another row."""
        if self.world_size == 1:
            return solve(rows)
        return join(self.map([partial(solve, some) for some in rows.tensor_split(min(self.world_size, len(rows)))]))


SINGLE_PROCESS = ProcessGroup()
