"""Byte ranges of the Hub's files: headers without the weights, and downloads that carry on where they stopped.

`hf_hub_download` deletes a file that was interrupted, which for a shard can be an hour's work. `HfFileSystem` has no
Xet, cannot be cancelled and trusts a mirror to honour a range. So Xet, or else plain HTTP, is asked here for just the
bytes that are missing.
"""

import functools
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, get_session
from huggingface_hub.utils import XetFileData, build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers

from quantui.core.errors import QuantUIError

log = logging.getLogger(__name__)

_PAUSES_SECONDS = (0.5, 1, 2, 4, 8)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_WAIT_SECONDS = 600  # The Hub counts requests over five minutes.
_Answer = TypeVar("_Answer")


def with_retries(ask: Callable[[], _Answer], stop: threading.Event | None = None) -> _Answer:
    """Asks again while the Hub is busy, or limits the rate of requests."""
    pauses, stop = iter(_PAUSES_SECONDS), stop or threading.Event()
    while True:
        try:
            return ask()
        except httpx.HTTPError as error:
            if getattr(error, "response", None) is None or not _waited(error, pauses, stop):
                raise


def _waited(error: Exception, pauses: Iterator[float], stop: threading.Event) -> bool:
    """Waits for as long as the Hub asks, or else the next pause. False if asking again is of no use."""
    response, pause = getattr(error, "response", None), next(pauses, None)
    if pause is None or (response is not None and response.status_code not in _PASSING_STATUSES):
        return False
    if response is not None and response.status_code == 429:
        limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
        asked = limit.reset_in_seconds if limit and not limit.remaining else int(after) if after.isdecimal() else 0
        if (pause := pause + asked) > _LONGEST_WAIT_SECONDS:
            return False
        log.warning("The Hub limits the rate of requests. Waiting %.0f s.", pause)
    stop.wait(pause)
    return not stop.is_set()


@dataclass
class RemoteFile:
    url: str
    size: int
    token: str | bool | None = field(repr=False)
    stop: threading.Event = field(default_factory=threading.Event)
    xet: XetFileData | None = None

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.pieces(start, end))

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes in between, as they arrive. A connection that drops is opened again where it ended."""
        pauses = iter(_PAUSES_SECONDS)
        while start < end and not self.stop.is_set():
            try:
                xet = None if constants.HF_HUB_DISABLE_XET else self.xet
                with closing(self._from_xet(xet, start, end) if xet else self._request(start, end)) as received:
                    for piece in received:
                        yield piece
                        start, pauses = start + len(piece), iter(_PAUSES_SECONDS)
                        if start == end or self.stop.is_set():
                            return
                raise httpx.ReadError("The reply ended early.")
            except httpx.HTTPError as error:
                if not (_waited(error, pauses, self.stop) or self.stop.is_set()):
                    raise

    def _from_xet(self, xet: XetFileData, start: int, end: int) -> Generator[bytes, None, None]:
        try:
            from hf_xet import XetFileInfo  # type: ignore[import-untyped]  # Some platforms lack it.

            group = _xet_session().new_download_stream_group(
                token_refresh_url=xet.refresh_route, token_refresh_headers=build_hf_headers(token=self.token)
            )
            stream = group.download_stream(XetFileInfo(xet.file_hash, self.size), start=start, end=end)
            try:
                yield from stream
            finally:
                stream.cancel()
            # `pieces` stops reading at `end`. hf_xet sometimes ends a stream that failed without raising.
            raise ConnectionError("the stream ended early")
        except Exception as error:  # It has retried already, and its errors share no class.
            self.xet = None  # Some networks let only the Hub's own hosts through.
            raise httpx.ReadError(f"Xet failed: {error}") from error

    def _request(self, start: int, end: int) -> Generator[bytes, None, None]:
        headers = build_hf_headers(token=self.token) | {"accept-encoding": "identity"}
        headers["range"] = f"bytes={start}-{end - 1 if end < self.size else ''}"
        with get_session().stream("GET", self.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            position = start if reply.status_code == 206 else 0  # A mirror may ignore the range.
            for piece in reply.iter_bytes():
                if wanted := piece[max(0, start - position) : end - position]:
                    yield wanted
                position += len(piece)


@functools.cache
def _xet_session() -> Any:
    from hf_xet import XetSession

    return XetSession()


def resume_download(partial: Path, remote: RemoteFile, sha256: str | None, advance: Callable[[int], None]) -> bool:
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
        raise QuantUIError(f"{remote.url} arrived damaged, and was discarded. Try again.")
    return True
