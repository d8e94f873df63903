"""What a person has chosen and typed in the page's forms."""

import logging
import threading
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantui.core import paths
from quantui.core.errors import without_tokens
from quantui.core.stored_json import read_versioned, write_versioned

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MOST_IN_MEMORY = 1000

Values = dict[str, Any]


class StoredForms:
    """In the home folder, so that they outlast the app."""

    def read(self, owner: str, name: str) -> Values:
        try:
            return dict(read_versioned(_file(owner, name), FORMAT_VERSION)["values"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def write(self, owner: str, name: str, values: Values) -> None:
        file = _file(owner, name)
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                write_versioned(file, FORMAT_VERSION, {"values": _masked(values)})
        except OSError as error:  # The page still holds the values, and must go on working.
            logger.warning("The page's settings could not be saved in %s: %s", file, error.strerror)

    def all(self) -> list[Values]:
        return [self.read(file.parent.name, file.stem) for file in (paths.home() / "forms").glob("*/*.json")]


class RememberedForms:
    """For a public app, which writes nothing that its visitors type."""

    def __init__(self) -> None:
        self._forms: dict[tuple[str, str], Values] = {}
        self._lock = threading.Lock()

    def read(self, owner: str, name: str) -> Values:
        return dict(self._forms.get((owner, name), {}))

    def write(self, owner: str, name: str, values: Values) -> None:
        with self._lock:
            self._forms.pop((owner, name), None)
            self._forms[owner, name] = _masked(values)
            if len(self._forms) > _MOST_IN_MEMORY:
                del self._forms[next(iter(self._forms))]


Forms = StoredForms | RememberedForms


def _file(owner: str, name: str) -> Path:
    return paths.home() / "forms" / owner / f"{name}.json"


def _masked(values: Values) -> Values:
    return {name: without_tokens(value) if isinstance(value, str) else value for name, value in values.items()}
