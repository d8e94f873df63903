"""How a worker finds the driver's model and code on its own machine, and makes sure that they are the same."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.models.padding import pad_mlps
from quantui.sources.source import Source, fetch_side_files, inspect_source

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class SourceRef:
    name: str
    revision: str | None
    trust_remote_code: bool
    widths: dict[str, int]
    digest: str
    base: str | None = None

    @classmethod
    def of(cls, source: Source) -> "SourceRef":
        widths = dict(source.widths)
        return cls(source.name, source.revision, source.trust_remote_code, widths, _digest(source), source.given_base)

    def find(self) -> Source:
        """A Hub model's shards are not downloaded until they are read."""
        remedy = "Copy or mount it at that path on every machine, or give a model on the Hub."
        if self.revision is None and not Path(self.name).exists():
            raise QuantUIError(f"{self.name} is not there. {remedy}")
        if self.base and Path(self.base).is_absolute() and not Path(self.base).exists():
            raise QuantUIError(f"{self.base} is not there. {remedy}")
        found = inspect_source(self.name, self.revision, trust_remote_code=self.trust_remote_code, base=self.base)
        source = pad_mlps(found, self.widths)
        if _digest(source) != self.digest:
            raise QuantUIError(f"{self.name} holds another model there. {remedy}")
        fetch_side_files(source)
        return source


def code_digest() -> str:
    """Two checkouts of one version can differ, and ranks that differ would wait for each other forever."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()


def _digest(source: Source) -> str:
    """Two fine-tunes of one model have the same headers, so a folder's weights are sampled too."""
    if source.base:
        return " ".join(map(_digest, source.stored()))
    if source.revision:
        return source.revision
    digest = hashlib.sha256(repr((source.config, sorted(source.tensors.items()))).encode())
    for path in source.weight_files():
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(path.stat().st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
