"""Whose a job or a result is, and where each owner's are kept."""

from pathlib import Path

from quantui import paths

LOCAL_OWNER = "local"


def owner_folder(owner: str) -> Path:
    """Holds an owner's results and listings."""
    return paths.home()


def owners() -> list[str]:
    """Those who have a folder."""
    return [LOCAL_OWNER]
