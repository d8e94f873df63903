"""Whether a result may be written to a folder."""

import os
from pathlib import Path

from quantui.errors import QuantUIError

PARTIAL = ".quantui-partial"
COMMIT_FILE = "commit.json"
SHARD_BYTES = 4_000_000_000
_LITTER = {PARTIAL, ".DS_Store", "lost+found"}


def holds_commit(output: Path) -> bool:
    """Whether a job left work in this folder that another attempt can go on from."""
    return os.path.isfile(output / PARTIAL / COMMIT_FILE)  # noqa: PTH113 - it never raises.


def check_destination(output: Path) -> None:
    """Refuse a folder that holds anything, so that nothing is ever overwritten."""
    try:
        nearest = next(path for path in (output, *output.parents) if path.exists())
        if not nearest.is_dir():
            raise QuantUIError(f"{nearest} is a file, so the result cannot go to {output}. Choose another folder.")
        if nearest == output and any(path.name not in _LITTER for path in output.iterdir()):
            raise QuantUIError(f"{output} is not empty. Choose a new folder, or delete that one first.")
    except OSError as error:
        raise QuantUIError(f"{output} cannot be used ({error.strerror}). Choose another folder.") from error
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise QuantUIError(f"You may not write to {nearest}. Choose another folder for the result.")
