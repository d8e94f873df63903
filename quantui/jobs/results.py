"""The finished models in the home folder."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantui.errors import QuantUIError
from quantui.jobs.store import LOCAL_OWNER, list_jobs, models_folder
from quantui.quality.record import Record, read_record


@dataclass(frozen=True)
class Result:
    folder: Path
    owner: str
    record: Record

    @property
    def name(self) -> str:
        return self.folder.name


def list_results(owner: str = LOCAL_OWNER) -> list[Result]:
    """Newest first. A result belongs to its job's owner, or to the local user if it came from a terminal."""
    owners = {job.name: job.owner for job in list_jobs(None)}
    results = []
    for folder in models_folder().glob("[!.]*"):
        if owners.get(folder.name, LOCAL_OWNER) == owner:
            with suppress(QuantUIError, OSError):  # Not one of ours, or one that we may not enter, like lost+found.
                results.append(Result(folder, owner, read_record(folder)))
    return sorted(results, key=lambda result: result.record.created, reverse=True)


def find_result(name: str, owner: str = LOCAL_OWNER) -> Result | None:
    """Names come from the page, so they are matched against the list and never joined to a path."""
    return next((result for result in list_results(owner) if result.name == name), None)


def delete_result(name: str, owner: str = LOCAL_OWNER) -> None:
    result = find_result(name, owner)
    if result is None:
        raise QuantUIError(f"There is no result named {name!r}. It may have been deleted already.")
    if result.folder.is_symlink():
        result.folder.unlink()
        return
    try:
        # Hidden first, so that a half-deleted result never looks whole.
        shutil.rmtree(result.folder.rename(result.folder.with_name(f".deleted-{secrets.token_hex(4)}")))
    except OSError as error:
        raise QuantUIError(
            f"{name} could not be deleted ({error.strerror}). Close any program that is using it, then try again."
        ) from error
