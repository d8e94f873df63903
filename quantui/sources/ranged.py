"""A seekable file over anything that gives byte ranges."""

import io
from collections.abc import Callable
from typing import BinaryIO, cast

from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]

_READ_AHEAD_BYTES = 1 << 18


def open_ranged(read: Callable[[int, int], bytes], size: int, on_close: Callable[[], None] = lambda: None) -> BinaryIO:
    """`read` takes a start and an end."""

    class File(AbstractBufferedFile):
        def _fetch_range(self, start: int, end: int) -> bytes:
            return read(start, min(end, size))

        def close(self) -> None:
            on_close()
            super().close()

    return cast(BinaryIO, io.BufferedReader(File(None, "", size=size, cache_type="none"), _READ_AHEAD_BYTES))
