"""Byte ranges of the Hub's files: headers without the weights, and downloads that carry on where they stopped.

The Hub client discards a file that was interrupted, which for a shard can be an hour's work.
"""

import hashlib
import io
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from quantui.errors import QuantUIError

_PAUSES_SECONDS = (0.5, 1, 2, 4, 8)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int, token: str | bool | None, stop: threading.Event | None = None) -> None:
        self.url, self._token, self.size = url, token, size
        self._position = 0
        self.stop = stop or threading.Event()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = b"".join(self.pieces(self._position, min(self._position + len(buffer), self.size)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes in between, as they arrive. A connection that drops is opened again where it ended."""
        pauses = iter(_PAUSES_SECONDS)
        while start < end and not self.stop.is_set():
            try:
                with closing(self._request(start, end)) as received:
                    for piece in received:
                        yield piece
                        start, pauses = start + len(piece), iter(_PAUSES_SECONDS)
                        if start == end or self.stop.is_set():
                            return
                raise httpx.ReadError("The reply ended early.")
            except httpx.HTTPError as error:
                response = getattr(error, "response", None)
                pause = next(pauses, None)
                if pause is None or (response is not None and response.status_code not in _PASSING_STATUSES):
                    raise
                self.stop.wait(pause)

    def _request(self, start: int, end: int) -> Generator[bytes, None, None]:
        headers = build_hf_headers(token=self._token) | {"accept-encoding": "identity"}
        headers["range"] = f"bytes={start}-{end - 1 if end < self.size else ''}"
        with get_session().stream("GET", self.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            position = start if reply.status_code == 206 else 0  # A mirror may ignore the range.
            for piece in reply.iter_bytes():
                if wanted := piece[max(0, start - position) : end - position]:
                    yield wanted
                position += len(piece)


def complete(partial: Path, remote: RemoteFile, sha256: str | None, advance: Callable[[int], None]) -> bool:
    """Add the rest of the file, and say whether that ended. What a crash left of it is trusted only by its checksum."""
    with partial.open("a+b") as file:
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        for piece in remote.pieces(file.tell(), remote.size):
            file.write(piece)
            digest.update(piece)
            advance(len(piece))
        size = file.tell()
        file.flush()
        os.fsync(file.fileno())
    if remote.stop.is_set():
        return False
    if size != remote.size or sha256 not in (None, digest.hexdigest()):
        partial.unlink()
        raise QuantUIError(f"{remote.url} arrived damaged, and was discarded. Run the same command again.")
    return True
