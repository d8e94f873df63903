"""A short test of this machine, and the chat speed that follows from it."""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quantui.hardware.cpu import choose_threads
from quantui.planning.duration import multiply_rate

_TEST_BYTES = 1 << 28  # More than a CPU's caches hold.
_PASSES = 8
_SHARE_OF_READ_RATE = 0.9
_ONE_TEST_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class MachineSpeed:
    read_rate: float
    """Bytes of RAM a second."""
    multiply_rate: float
    """float32 multiply-adds a second."""
    threads: int

    def tokens_per_second(self, bytes_per_token: float) -> float:
        """Each token of a reply reads every weight that it uses once, and the kernels keep up with the memory."""
        return _SHARE_OF_READ_RATE * self.read_rate / bytes_per_token


def measure_speed(again: bool = False) -> MachineSpeed:
    """About a second the first time. Later plans use the same figures, until it is asked to run `again`."""
    with _ONE_TEST_AT_A_TIME:
        if again:
            _read_rate.cache_clear()
            multiply_rate.cache_clear()
        return MachineSpeed(_read_rate(), multiply_rate(), choose_threads(None))


@functools.cache
def _read_rate() -> float:
    threads, times = choose_threads(None), []
    with ThreadPoolExecutor(threads) as pool:
        parts = list(pool.map(lambda _: np.ones(_TEST_BYTES // threads, np.uint8), range(threads)))
        for _ in range(_PASSES):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - started)
    return _TEST_BYTES / min(times)
