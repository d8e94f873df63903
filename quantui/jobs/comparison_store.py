"""The app's comparisons: a file each in the home folder, or in memory alone for a public app."""

import logging
import secrets
import time
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

from quantui.core import paths
from quantui.core.errors import QuantUIError
from quantui.core.stored_json import read_versioned, validated, write_versioned
from quantui.evaluation.compared import Compared
from quantui.jobs.store import State

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class SavedComparison:
    id: str = field(default_factory=lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
    created: Annotated[float, Field(ge=0, lt=2**33)] = field(default_factory=time.time)
    models: tuple[str, ...]
    """As they were asked for."""
    task: str = ""
    state: State = State.QUEUED
    error: str = ""
    found: Compared | None = None
    """All that is known so far."""

    @property
    def active(self) -> bool:
        return self.state in (State.QUEUED, State.RUNNING)

    @property
    def title(self) -> str:
        return ", ".join([model.name for model in self.found.models] if self.found else self.models)


def save_comparison(comparison: SavedComparison) -> None:
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_versioned(_file(comparison), FORMAT_VERSION, asdict(comparison))


def saved_comparisons() -> list[SavedComparison]:
    """One that was saved while it ran is listed as interrupted. The app that runs it knows better."""
    found = []
    for file in _folder().glob("*.json"):
        try:
            stamp = file.stat()
        except OSError:  # Another window has just deleted it.
            continue
        found.append(_read(file, stamp.st_mtime_ns, stamp.st_size))
    return list(filter(None, found))


def delete_comparison(comparison: SavedComparison) -> None:
    try:
        _file(comparison).unlink(missing_ok=True)
    except OSError as error:
        raise QuantUIError(f"It could not be deleted ({error.strerror}). Make {_folder()} writable.") from error


@lru_cache(maxsize=256)  # The page lists them every second while one runs.
def _read(file: Path, changed: int, size: int) -> SavedComparison | None:
    try:
        saved = validated(SavedComparison, read_versioned(file, FORMAT_VERSION) | {"id": file.stem})
    except (OSError, ValueError) as error:
        logger.warning("Skipping the comparison in %s: %s", file, error)
        return None
    return replace(saved, state=State.INTERRUPTED) if saved.active else saved


def _file(comparison: SavedComparison) -> Path:
    return _folder() / f"{comparison.id}.json"


def _folder() -> Path:
    return paths.home() / "comparisons"
