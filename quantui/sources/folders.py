"""A model's files, looked into alike on this machine and on the Hub."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.sources import hub, pickled
from quantui.sources.headers import MAX_JSON_BYTES, SAFETENSORS, TensorInfo, opened, safetensors_contents


class Folder:
    revision: str | None = None

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def json_file(self, file: str) -> Path:
        """Its path, ready to be read."""
        return self.path / file

    def contents(self, shard: str) -> dict[str, TensorInfo]:
        with opened(self.path / shard) as (file, size):
            return _reader(shard)(file, size, shard, str(self.path / shard))

    def missing_error(self, message: str) -> QuantUIError:
        """The error for a file that is not there."""
        return QuantUIError(message)


class HubFolder(Folder):
    """One commit. Without a connection, it is what the cache has of it."""

    def __init__(self, name: str, snapshot: Path) -> None:
        self.name, self.path, self.revision = name, snapshot, snapshot.name
        self._unreachable: QuantUIError | None = None

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """Asked for only when the cache cannot answer."""
        try:
            return hub.list_files(self.name, self.path)
        except hub.HubUnreachableError as error:
            self._unreachable = error
            return {}

    def has(self, file: str) -> bool:
        if super().has(file):
            return True
        absent = hub.HubFile(self.name, self.path, file).absence
        if absent.is_file():
            return False
        if self._sizes and file not in self._sizes:
            with suppress(OSError):  # The cache may be read-only.
                absent.parent.mkdir(parents=True, exist_ok=True)
                absent.touch()
        return file in self._sizes

    def json_file(self, file: str) -> Path:
        if not super().has(file) and self._sizes.get(file, 0) > MAX_JSON_BYTES:
            raise QuantUIError(f"{file} of {self.name} is too large for a JSON file. Choose another model.")
        hub.download_small(self.name, self.path.name, file)
        return self.path / file

    def contents(self, shard: str) -> dict[str, TensorInfo]:
        if super().has(shard):
            return super().contents(shard)
        with hub.open_remote(self.name, self.path.name, shard, self._sizes[shard]) as (file, size):
            return _reader(shard)(file, size, shard, f"{shard} of {self.name}")

    def missing_error(self, message: str) -> QuantUIError:
        return self._unreachable or super().missing_error(message)


def _reader(shard: str) -> Callable[..., dict[str, TensorInfo]]:
    return safetensors_contents if shard.endswith(SAFETENSORS) else pickled.pickled_contents
