"""The method as the block loop sees it, while the workers run the real one."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from quantui.distributed.runner import StageOutput
from quantui.distributed.worker_group import WorkerGroup
from quantui.pipeline.executor import in_batches
from quantui.pipeline.method import Quantized, Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities


class RemoteMethod(Rounding):
    def __init__(
        self, setting: Setting, workers: WorkerGroup, windows: Tensor, sensitivities: Sensitivities, in_step: bool
    ) -> None:
        """With `in_step`, a branch can be run after each of its stages, and not only after the last."""
        super().__init__(setting)
        self._workers, self._sensitivities, self._in_step = workers, sensitivities, in_step
        self._stream_names, self._batches = set(workers.stream("begin", windows)), len(in_batches(windows))
        self._block = -1
        self._branches = deque[Iterator[StageOutput]]()
        """Those of the block that the workers have been given, and that are still to be read."""

    def quantize(self, index: int, branch: Any) -> Iterator[Quantized]:
        """`branch` ends up as the workers' did."""
        if index != self._block:
            self._start(index)
        with self._workers.handling_losses(self._doing()):
            for output in self._branches.popleft():
                own = branch.parameters() if output.floats else {}
                for name, tensor in output.floats.items():
                    own[name].copy_(tensor)
                for name, weight in output.rounded.items():
                    branch.install(name, weight, self.setting.store.folder)
                for message in output.warnings:
                    self.setting.warn(message)
                if output.rounded:
                    yield output.rounded

    def export_streams(self) -> Iterator[tuple[str, int, Tensor]]:
        with self._workers.handling_losses(self._doing()):
            batches = self._workers.collect("export_streams")
            # The block no longer depends on the workers, so they go on while it is committed.
            if self._block + 1 < self.setting.model.architecture.blocks:
                self._start(self._block + 1)
            yield from batches

    def restore_streams(self, read: Callable[[str, int], Tensor]) -> None:
        names = self._stream_names
        inputs = ((number, {name: read(name, number) for name in names}) for number in range(self._batches))
        with self._workers.handling_losses("starting"):
            list(self._workers.map("restore_batch", inputs))

    def _start(self, index: int) -> None:
        files, parts = self._sensitivities.export_block(index), range(len(self.setting.model.layouts(index)))
        self._branches = deque(self._workers.stream("quantize", index, part, files, self._in_step) for part in parts)
        self._block = index

    def _doing(self) -> str:
        return f"quantizing block {self._block + 1}"
