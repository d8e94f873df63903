"""Making the home folder ready for jobs, and bringing an earlier version's up to date."""

import stat
from contextlib import suppress
from pathlib import Path

from quantui.core import paths
from quantui.jobs.listings import read_listings
from quantui.jobs.owners import LOCAL_OWNER, owner_folder
from quantui.jobs.store import jobs_folder, list_jobs, save_job, stored_version

_PRIVATE = ("models", "listings", "private", "forms", "visitors", "packed", "adapters")


def prepare_home() -> None:
    paths.home().mkdir(mode=0o700, parents=True, exist_ok=True)
    if not jobs_folder().is_dir() or jobs_folder().stat().st_mode & stat.S_IRWXO:
        _close_to_others()
    move_visitors_apart()


def _close_to_others() -> None:
    """The home folder may be one that others use too, so only ours in it are closed. One opened later stays open."""
    for folder in (*(paths.home() / name for name in _PRIVATE), jobs_folder()):
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(OSError):  # Some file systems have no modes.
            folder.chmod(0o700)


def move_visitors_apart() -> None:
    """Before `job.json` 4, visitors' results and listings lay among the local user's."""
    listings = read_listings(LOCAL_OWNER)
    for name, listing in listings.items():
        if listing.owner != LOCAL_OWNER:  # Its result goes first, so that an interrupted move is taken up again.
            if not listing.folder:
                _move(Path("models", name), listing.owner)
            _move(Path("listings", f"{name}.json"), listing.owner)
    for job in list_jobs(None):
        if job.owner != LOCAL_OWNER and stored_version(job) < 4:
            if job.name not in listings:
                _move(Path("models", job.name), job.owner)
            save_job(job)  # In today's version, as the local user may now take the same name.


def _move(place: Path, owner: str) -> None:
    old, new = paths.home() / place, owner_folder(owner) / place
    if old.exists() and not new.exists():
        new.parent.mkdir(parents=True, exist_ok=True)
        old.rename(new)
