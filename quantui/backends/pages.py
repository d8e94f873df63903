"""Memory for native code, on huge pages where the system has them."""

import ctypes
import functools
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quantui.backends.kernels import OUT_OF_MEMORY
from quantui.core.errors import QuantUIError

_ARENA_BYTES = 256 << 20
HUGE_PAGE = 2 << 20
_CACHE_LINE = 64

Room = Callable[[int], int]
"""Gives the address of so many zero bytes."""


class Pages:
    """Zero bytes at `address`, which take up memory only once they are written."""

    def __init__(self, size: int) -> None:
        try:
            self._memory = mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise QuantUIError(OUT_OF_MEMORY) from error
        with suppress(AttributeError, OSError):  # Only some Linux kernels have them.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.address, self.size = start + -start % HUGE_PAGE, size


class Arena:
    """Matrices lie end to end, so that they share huge pages and each one's prefetching runs into the next."""

    def __init__(self) -> None:
        self._pages: list[Pages] = []
        self._used = 0

    def take(self, size: int) -> int:
        size += -size % _CACHE_LINE
        if not self._pages or self._used + size > self._pages[-1].size:
            self._pages.append(Pages(max(size, _ARENA_BYTES)))
            self._used = 0
        self._used += size
        return self._pages[-1].address + self._used - size


class Mapping:
    """Part of a file, read-only. Unlike Python's mmap, it has an address and may reach past the file's end."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        libc = _libc()
        self.address: int = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, self.address, size).atexit = False
        with suppress(AttributeError):
            libc.madvise(self.address, size, mmap.MADV_HUGEPAGE)


def write_huge_page(descriptor: int, offset: int) -> None:
    """Linux splits the page unless all the zeros are already in memory, which those of `bytes(size)` are not."""
    os.pwrite(descriptor, bytearray(HUGE_PAGE), offset)


def mapping_is_slower(folder: Path) -> bool:
    """Whether memory gets huge pages and a file mapped from `folder` does not. Small ones cost decoding 5% or more."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        before = _huge_kilobytes()
        pages = Pages(HUGE_PAGE)
        ctypes.memset(pages.address, 1, 1)
        write_huge_page(file.fileno(), 0)
        mapping = Mapping(file.fileno(), 0, HUGE_PAGE)
        ctypes.string_at(mapping.address, 1)
        grown = {kind for kind, size in _huge_kilobytes().items() if size > before[kind]}
        return grown == {"AnonHugePages"}
    return False


def _huge_kilobytes() -> dict[str, int]:
    summary = Path("/proc/self/smaps_rollup").read_text()
    return {kind: int(size) for kind, size in re.findall(r"(AnonHugePages|\w+PmdMapped): +(\d+)", summary)}


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, region = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.munmap.argtypes, libc.madvise.argtypes = region, (*region, ctypes.c_int)
    return libc
