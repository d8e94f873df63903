"""Whose a job or a result is, and where each owner's are kept."""

from contextlib import suppress
from pathlib import Path

from quantui.core import paths

LOCAL_OWNER = "local"


def owner_folder(owner: str) -> Path:
    """Holds an owner's results and listings. In a shared one, a name such as `x-2` would tell of others' results."""
    return paths.home() if owner == LOCAL_OWNER else _visitors() / owner


def owners() -> list[str]:
    """Those who have a folder."""
    return [LOCAL_OWNER, *(folder.name for folder in _visitors().glob("[!.]*"))]


def remove_if_empty(visitor: str) -> None:
    folder = _visitors() / visitor
    for each in (*folder.glob("*"), folder):
        with suppress(OSError):
            each.rmdir()


def _visitors() -> Path:
    return paths.home() / "visitors"
