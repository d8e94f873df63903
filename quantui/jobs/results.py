"""The finished models: those in the home folder, and checkpoints elsewhere that were added to the list."""

import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from quantui.checkpoint.encoding import encoding_of, named_numbers
from quantui.checkpoint.source import Source, inspect_source
from quantui.errors import QuantUIError
from quantui.jobs.listings import Listing, Score, changing_listings, drop_listing, read_listings, save_listing
from quantui.jobs.store import LOCAL_OWNER, list_jobs, models_folder
from quantui.paths import typed_path
from quantui.quality.card import CARD_FILE, standing_card
from quantui.quality.record import RECORD_FILE, Record, Report, read_record, write_record
from quantui.runtime.cache_folder import drop_deleted_models

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.gguf")
"""Of a folder that has several kinds, the first is read."""
_MAX_STEM = 60


@dataclass(frozen=True)
class Result:
    name: str
    folder: Path
    owner: str
    record: Record | None
    """None for another tool's checkpoint."""
    listing: Listing
    size_bytes: int
    created: float

    @property
    def elsewhere(self) -> bool:
        return bool(self.listing.folder)

    @property
    def format(self) -> str:
        return self.record.recipe.format if self.record else self.listing.format

    @property
    def source(self) -> str:
        """The original's Hub name or folder; empty if it is not known."""
        return self._origin.source if self._origin else ""

    @property
    def revision(self) -> str | None:
        return self._origin.revision if self._origin else None

    @property
    def source_bytes(self) -> int:
        return self._origin.source_bytes if self._origin else 0

    @property
    def report(self) -> Report | None:
        return self._origin.report if self._origin else None

    @property
    def scored_record(self) -> Record | None:
        """The record, with a score that only the listing holds."""
        return self.record and replace(self.record, **(vars(self.listing.score) if self.listing.score else {}))

    @property
    def _origin(self) -> Score | Record | None:
        return self.listing.score or self.record


def list_results(owner: str | None = LOCAL_OWNER) -> list[Result]:
    """An owner's results, or everyone's for None, newest first. One that nothing claims is the local user's."""
    return sorted(_results(owner), key=lambda result: result.created, reverse=True)


def find_result(name: str, owner: str = LOCAL_OWNER) -> Result | None:
    """Names come from the page, so they are matched against the list and never joined to a path."""
    return next(_results(owner, name), None)


def require_result(name: str, owner: str = LOCAL_OWNER) -> Result:
    if result := find_result(name, owner):
        return result
    raise QuantUIError(f"There is no result named {name!r:.200}. It may have been deleted or moved.")


def add_result(folder: str | Path, owner: str = LOCAL_OWNER, wanted_name: str = "") -> Result:
    """List a checkpoint, ours or another tool's, where it is. Adding it again changes nothing."""
    if not str(folder).strip():
        raise QuantUIError("No folder was named. Give the one that holds the checkpoint's config.json and weights.")
    source = inspect_source(typed_path(folder))
    format, settings = listable_encoding(source)
    widths = ", ".join(map(str, sorted(named_numbers(settings, "bits", "num_bits"))))
    with changing_listings():
        listed = next((result for result in _results(owner) if result.folder.resolve() == source.folder), None)
        if listed:  # Saved all the same, so that its owner is known after its job is forgotten.
            name, listing = listed.name, listed.listing
        else:
            name = _free_name(wanted_name or source.folder.name)
            listing = Listing(owner=owner, added=time.time(), folder=str(source.folder), format=format, widths=widths)
            _read(name, source.folder, listing)  # Refuses a damaged record.
        save_listing(name, listing)
    return require_result(name, owner)


def listable_encoding(source: Source) -> tuple[str, Mapping[str, Any]]:
    """Refuses a model that is unreadable, or that its folder alone would not load."""
    if source.adapter:
        raise QuantUIError(f"{source.name} is an adapter, not a whole checkpoint. Quantize it, or type it into Chat.")
    if source.gguf and len(list(source.folder.glob("[!.]*.gguf"))) > 1:
        raise QuantUIError(f"{source.folder} holds several GGUF files. Give this one a folder of its own.")
    return encoding_of(source)


def reserve_conversion(result: Result, format: str) -> Path:
    """A new folder in the home folder, for `result` in another format. `release_result` gives it up."""
    with changing_listings():
        name = _free_name(result.name.removesuffix(f"-{result.format}"), f"-{format}")
        save_listing(name, Listing(owner=result.owner, added=time.time(), format=format, widths=result.listing.widths))
    return models_folder() / name


def release_result(folder: Path) -> None:
    _remove(folder)
    drop_listing(folder.name)


def note_result(name: str, owner: str, **facts: Any) -> None:
    """Keep fields of a `Listing`. A score of our own result goes into its record, so that it travels with it."""
    with changing_listings():
        result = require_result(name, owner)
        if result.record and not result.elsewhere and not result.folder.is_symlink() and "score" in facts:
            record = replace(result.record, **vars(facts.pop("score")))
            write_record(result.folder, record)
            (result.folder / CARD_FILE).write_text(standing_card(result.folder, record), encoding="utf-8")
        save_listing(name, replace(result.listing, **facts))


def delete_result(name: str, owner: str = LOCAL_OWNER) -> None:
    """Of a checkpoint that lives elsewhere, only the listing goes."""
    result = require_result(name, owner)
    try:
        if not result.elsewhere:
            _remove(result.folder)
        drop_listing(name)
    except OSError as error:
        raise QuantUIError(
            f"{name} could not be deleted ({error.strerror}). Close any program that is using it, then try again."
        ) from error
    drop_deleted_models()


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():  # Hidden first, so that a half-deleted result never looks whole.
        shutil.rmtree(folder.rename(folder.with_name(f".deleted-{secrets.token_hex(4)}")))


def _results(owner: str | None, only: str | None = None) -> Iterator[Result]:
    listings, home = read_listings(), models_folder()
    owners = {job.output: job.owner for job in list_jobs(None)}
    folders = {folder.name: folder for folder in home.glob("[!.]*")}
    folders |= {name: Path(listing.folder) for name, listing in listings.items() if listing.folder}
    for name, folder in folders.items():
        listing = listings.get(name) or Listing(owner=owners.get(folder, LOCAL_OWNER))
        if only in (None, name) and owner in (None, listing.owner):
            with suppress(QuantUIError, OSError):  # Not one of ours, or one that we may not enter, like lost+found.
                yield _read(name, folder, listing)


def _read(name: str, folder: Path, listing: Listing) -> Result:
    record = read_record(folder) if not listing.format or (folder / RECORD_FILE).exists() else None
    files = [file.stat() for file in next(filter(None, (list(folder.glob(each)) for each in _WEIGHT_FILES)), [])]
    size, changed = sum(file.st_size for file in files), max((file.st_mtime_ns for file in files), default=0)
    if listing.weights != (weights := f"{size} {changed}"):
        listing = replace(listing, weights=weights, score=None, speed=None, published="")
    if record:
        return Result(name, folder, listing.owner, record, listing, record.size_bytes, listing.added or record.created)
    (folder / "config.json").stat()  # It is written last, so without it a conversion has not finished.
    return Result(name, folder, listing.owner, None, listing, size, listing.added)


def _free_name(wanted: str, ending: str = "") -> str:
    stem = (re.sub(r"[^\w.-]+", "-", wanted)[:_MAX_STEM].strip(".-") or "model") + ending
    coming = (job.name for job in list_jobs(None) if not job.destination)  # A terminal's job writes elsewhere.
    taken = [*read_listings(), *coming, *(path.name for path in models_folder().glob("*"))]
    folded = {name.casefold() for name in taken}  # Some file systems ignore letter case.
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in folded)
