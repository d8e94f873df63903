"""A model's files, looked into alike on this machine and on the Hub."""

from collections.abc import Callable
from pathlib import Path

from quantui.checkpoint import hub, pickled
from quantui.checkpoint.headers import MAX_JSON_BYTES, SAFETENSORS, TensorInfo, opened, safetensors_contents
from quantui.errors import QuantUIError


class Folder:
    revision: str | None = None

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def small(self, file: str) -> Path:
        """A JSON file, ready to be read."""
        return self.path / file

    def contents(self, shard: str) -> dict[str, TensorInfo]:
        with opened(self.path / shard) as (file, size):
            return _reader(shard)(file, size, shard, str(self.path / shard))

    def lacking(self, message: str) -> QuantUIError:
        """The error for a file that is not there."""
        return QuantUIError(message)


class HubFolder(Folder):
    """One commit. Without a connection, it is what the cache has of it."""

    def __init__(self, name: str, snapshot: Path) -> None:
        self.name, self.path, self.revision = name, snapshot, snapshot.name
        self._sizes: dict[str, int] = {}
        self._unreachable: QuantUIError | None = None
        try:
            self._sizes = hub.list_files(name, snapshot)
        except hub.HubUnreachableError as error:
            self._unreachable = error

    def has(self, file: str) -> bool:
        return file in self._sizes or super().has(file)

    def small(self, file: str) -> Path:
        if self._sizes.get(file, 0) > MAX_JSON_BYTES:
            raise QuantUIError(f"{file} of {self.name} is too large for a JSON file. Choose another model.")
        hub.download_small(self.name, self.path.name, file)
        return self.path / file

    def contents(self, shard: str) -> dict[str, TensorInfo]:
        if super().has(shard):
            return super().contents(shard)
        with hub.open_remote(self.name, self.path.name, shard, self._sizes[shard]) as (file, size):
            return _reader(shard)(file, size, shard, f"{shard} of {self.name}")

    def lacking(self, message: str) -> QuantUIError:
        return self._unreachable or super().lacking(message)


def _reader(shard: str) -> Callable[..., dict[str, TensorInfo]]:
    return safetensors_contents if shard.endswith(SAFETENSORS) else pickled.pickled_contents
