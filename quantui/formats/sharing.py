"""A weight file as others get it, without anything that tells where it was made."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from quantui.sources.headers import SAFETENSORS, encode_header


@dataclass(frozen=True)
class SharedFile:
    """`head`, and then the file at `path` from `start` on, so that weights get a new header without being copied."""

    head: bytes = b""
    path: Path | None = None
    start: int = 0

    @property
    def size(self) -> int:
        return len(self.head) + (self.path.stat().st_size - self.start if self.path else 0)

    def open(self) -> BinaryIO:
        from quantui.sources.ranged import open_ranged  # fsspec would slow the start of every command.

        if self.path is None:
            return io.BytesIO(self.head)
        rest = self.path.open("rb")

        def read(start: int, end: int) -> bytes:
            head = self.head[start:end]
            rest.seek(self.start + max(0, start - len(self.head)))
            return head + rest.read(end - start - len(head))

        return open_ranged(read, self.size, rest.close)


def without_metadata(path: Path) -> SharedFile:
    """Loaders read only `format` from a safetensors file's metadata."""
    if path.suffix == SAFETENSORS:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        if (metadata := header.get("__metadata__") or {}).keys() - {"format"}:
            header["__metadata__"] = {"format": metadata.get("format", "pt")}
            return SharedFile(encode_header(header), path, 8 + length)
    return SharedFile(path=path)
