"""Deletes the sizes that a search has made, with what the home folder keeps of them. Free of torch."""

import shutil
from contextlib import suppress
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.pipeline.workspace import Workspace
from quantui.results.private_facts import drop_private_facts
from quantui.results.record import RECORD_FILE, read_record


def discard_size(folder: Path) -> None:
    with suppress(QuantUIError):
        drop_private_facts(read_record(folder).id)
    (folder / RECORD_FILE).unlink(missing_ok=True)  # First, so that a half-deleted size never looks whole.
    shutil.rmtree(folder, ignore_errors=True)


def sizes_in(output: Path) -> list[str]:
    """The ids of the finished sizes that an unfinished search holds."""
    ids = []
    for file in Workspace(output).sizes.glob(f"*/{RECORD_FILE}"):
        with suppress(QuantUIError, OSError):
            ids.append(read_record(file.parent).id)
    return ids
