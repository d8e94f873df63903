"""What the app knows of a result beyond its own folder: whose it is, where it lives, and what was measured later."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from quantui.core.errors import QuantUIError
from quantui.core.stored_json import NonNegative, read_versioned, validated, write_versioned
from quantui.jobs.owners import LOCAL_OWNER, owner_folder
from quantui.results.private_facts import make_room
from quantui.results.record import Score

_VERSION = 3  # Version 2 added `comparison`, and `source_digest` to a score. Version 3 added `sizes`.


@dataclass(frozen=True)
class Speed:
    tokens_per_second: NonNegative
    backend: str
    prompt_tokens_per_second: NonNegative | None = None
    """Only the speed test measures it; the other figure may come from a chat."""


@dataclass(frozen=True, kw_only=True)
class Measured:
    score: Score | None = None
    """Against its original, where its own record cannot take it."""
    comparison: Score | None = None
    """Against some other model."""
    speed: Speed | None = None


@dataclass(frozen=True, kw_only=True)
class Listing(Measured):
    owner: str
    weights: str = ""
    """Changes when the weights do, and what was measured then no longer holds."""
    added: NonNegative = 0.0
    """When a checkpoint that no job made joined the list."""
    folder: str = ""
    """Of a checkpoint that lives elsewhere, and is never changed or deleted. Or a GGUF file that stands alone."""
    format: str = ""
    widths: str = ""
    """With `format`, all that is known of how another tool made it."""
    published: str = ""
    sizes: dict[str, Measured] = field(default_factory=dict)
    """For a result of several, by their names."""


def read_listings(owner: str = LOCAL_OWNER) -> dict[str, Listing]:
    """By name. One that cannot be read is left out."""
    listings = {}
    for file in _folder(owner).glob("*.json"):
        with suppress(OSError, ValueError):
            listings[file.stem] = validated(Listing, read_versioned(file, _VERSION))
    return listings


@contextmanager
def changing_listings() -> Iterator[None]:
    """Hold this from reading a listing to saving it."""
    try:
        _folder(LOCAL_OWNER).mkdir(parents=True, exist_ok=True)
        with FileLock(_folder(LOCAL_OWNER) / "listings.lock"):
            yield
    except OSError as error:
        raise QuantUIError(f"The list of models cannot be saved ({error.strerror}). {make_room()}") from error


def save_listing(name: str, listing: Listing) -> None:
    _folder(listing.owner).mkdir(parents=True, exist_ok=True)
    write_versioned(_folder(listing.owner) / f"{name}.json", _VERSION, asdict(listing))


def drop_listing(name: str, owner: str) -> None:
    (_folder(owner) / f"{name}.json").unlink(missing_ok=True)


def _folder(owner: str) -> Path:
    return owner_folder(owner) / "listings"
