"""The quantizer as the block loop sees it, while the workers run the real one."""

from collections import deque
from collections.abc import Callable, Iterator

from torch import Tensor

from quantui.distributed.runner import SetOutput
from quantui.distributed.worker_group import WorkerGroup
from quantui.methods.quantizer import Context, Quantized, Quantizer
from quantui.models.loaded import BlockSublayer
from quantui.pipeline.executor import in_batches
from quantui.pipeline.sensitivity import Sensitivities


class RemoteQuantizer(Quantizer):
    def __init__(self, context: Context, workers: WorkerGroup, windows: Tensor, sensitivities: Sensitivities) -> None:
        super().__init__(context)
        self._workers, self._sensitivities = workers, sensitivities
        self._stream_names, self._batches = set(workers.stream("begin", windows)), len(in_batches(windows))
        self._block = -1
        self._sublayers = deque[Iterator[SetOutput]]()
        """Those of the block that the workers have been given, and that are still to be read."""

    def quantize(self, sublayer: BlockSublayer) -> Iterator[Quantized]:
        """`sublayer` ends up as the workers' did."""
        if sublayer.block != self._block:
            self._start(sublayer.block)
        with self._workers.handling_losses(self._doing()):
            for output in self._sublayers.popleft():
                own = sublayer.parameters() if output.floats else {}
                for name, tensor in output.floats.items():
                    own[name].copy_(tensor)
                for name, weight in output.rounded.items():
                    sublayer.install(name, weight, self.context.store.folder)
                for message in output.warnings:
                    self.context.warn(message)
                if output.rounded:
                    yield output.rounded

    def export_streams(self) -> Iterator[tuple[str, int, Tensor]]:
        with self._workers.handling_losses(self._doing()):
            batches = self._workers.collect("export_streams")
            # The block no longer depends on the workers, so they go on while it is committed.
            if self._block + 1 < self.context.model.spec.blocks:
                self._start(self._block + 1)
            yield from batches

    def restore_streams(self, read: Callable[[str, int], Tensor]) -> None:
        names = self._stream_names
        inputs = ((number, {name: read(name, number) for name in names}) for number in range(self._batches))
        with self._workers.handling_losses("starting"):
            list(self._workers.map("restore_batch", inputs))

    def _start(self, index: int) -> None:
        files, parts = self._sensitivities.export_block(index), self.context.model.sublayers(index)
        self._sublayers = deque(self._workers.stream("quantize", index, part, files) for part in parts)
        self._block = index

    def _doing(self) -> str:
        return f"quantizing block {self._block + 1}"
