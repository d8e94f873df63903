"""Making the home folder ready for jobs, and bringing an earlier version's up to date."""

import stat
from contextlib import suppress

from quantui import paths
from quantui.jobs.store import jobs_folder

_PRIVATE = ("models", "listings", "packed", "adapters")


def prepare_home() -> None:
    paths.home().mkdir(mode=0o700, parents=True, exist_ok=True)
    if not jobs_folder().is_dir() or jobs_folder().stat().st_mode & stat.S_IRWXO:
        _close_to_others()


def _close_to_others() -> None:
    """The home folder may be one that others use too, so only ours in it are closed. One opened later stays open."""
    for folder in (*(paths.home() / name for name in _PRIVATE), jobs_folder()):
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(OSError):  # Some file systems have no modes.
            folder.chmod(0o700)
