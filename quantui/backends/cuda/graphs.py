"""Capturing and timing CUDA graphs."""

from collections.abc import Callable
from statistics import median

import torch

from quantui.backends.cuda.placement import FLUSH_BYTES

_TIMINGS = 9


class Recorder:
    """For one GPU, which must be current. Work must have run once before, so that its kernels are loaded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch.cuda.graph would capture every GPU's work on one stream, of the first GPU that used it.
        self._stream = torch.cuda.Stream(device)

    def capture(self, work: Callable[[], object], beside: torch.cuda.CUDAGraph | None = None) -> torch.cuda.CUDAGraph:
        """It shares its scratch memory with `beside`, so what `work` makes lasts only until either is replayed."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            # In the default mode, another thread's use of CUDA would spoil the capture.
            graph.capture_begin(pool=beside.pool() if beside else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def seconds(self, work: Callable[[], object]) -> float:
        """As in decoding: with no cost for Python, and with none of its weights in the L2 cache."""
        graph, flush = self.capture(work), torch.zeros(FLUSH_BYTES // 4, device=self._device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMINGS)]
        for start, end in events:
            flush.sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize(self._device)
        return median(start.elapsed_time(end) for start, end in events) / 1000
