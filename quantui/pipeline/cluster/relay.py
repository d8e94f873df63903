"""The method as the block loop sees it, while the workers run the real one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from quantui.families.streamed import LoadedBranch
from quantui.pipeline.cluster.crew import Crew
from quantui.pipeline.method import Quantized, Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities


class Relay(Rounding):
    def __init__(
        self, setting: Setting, crew: Crew, sensitivities: Sensitivities, streams: Sequence[str], batches: int
    ) -> None:
        super().__init__(setting)
        self._crew, self._sensitivities = crew, sensitivities
        self._batches = list(itertools.product(streams, range(batches)))
        self._block = -1
        self._news: Iterator[tuple[str, Any]] = iter(())

    def quantize(self, index: int, branch: LoadedBranch) -> Iterator[Quantized]:
        """The workers go through a whole block unbidden. `branch` ends up as theirs did."""
        starts, self._block = index != self._block, index
        with self._crew.watching(self._doing()):
            if starts:
                self._await_block()
                self._news = self._crew.run("quantize", index, self._sensitivities.export_block(index))
            for kind, content in self._news:
                if kind == "warning":
                    self.setting.warn(content)
                elif kind == "stage":
                    for name, weight in content.items():
                        weight.dequantize(out=branch.linears()[name].weight.data)
                    yield content
                elif kind == "floats":
                    own = branch.parameters()
                    for name, tensor in content.items():
                        own[name].copy_(tensor)
                    return

    def export_streams(self) -> Iterator[tuple[str, int, Tensor]]:
        with self._crew.watching(self._doing()):
            self._await_block()
            orders = ((self._owner(number), (stream, number)) for stream, number in self._batches)
            for (stream, number), batch in zip(self._batches, self._crew.ask("read_batch", orders), strict=True):
                yield stream, number, batch

    def restore_streams(self, read: Callable[[str, int], Tensor]) -> None:
        with self._crew.watching(self._doing()):
            orders = ((self._owner(number), (stream, number, read(stream, number))) for stream, number in self._batches)
            list(self._crew.ask("write_batch", orders))

    def _await_block(self) -> None:
        """Its last weights come before its streams have moved on."""
        list(self._news)

    def _owner(self, batch: int) -> int:
        return batch % len(self._crew.team)

    def _doing(self) -> str:
        return f"quantizing block {self._block + 1}" if self._block >= 0 else "starting"
