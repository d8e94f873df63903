"""A job's unfinished files. They stay out of sight until the result is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from quantui.checkpoint.destination import PARTIAL, check_destination
from quantui.errors import QuantUIError
from quantui.quality.record import RECORD_FILE

# Loaders look for the config and the page for the record, so these two arrive last.
_LAST = {"config.json": 1, RECORD_FILE: 2}


class Workspace:
    """Inside the output folder, which may be a mount point that nothing can be renamed onto."""

    def __init__(self, output: Path) -> None:
        self.result = output / PARTIAL / "result"
        self.scratch = output / PARTIAL / "scratch"
        self._output = output

    def publish(self) -> None:
        for path in sorted(self.result.iterdir(), key=lambda path: _LAST.get(path.name, 0)):
            path.rename(self._output / path.name)


@contextmanager
def open_workspace(output: Path) -> Iterator[Workspace]:
    check_destination(output)
    existed = output.exists()
    (output / PARTIAL).mkdir(parents=True, exist_ok=True)
    lock = _lock(output)
    try:
        lock.acquire()
    except Timeout:
        raise QuantUIError(f"Another job is writing to {output}. Wait for it, or choose another folder.") from None
    try:
        workspace = Workspace(output)
        for folder in (workspace.result, workspace.scratch):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        yield workspace
    except (OSError, SafetensorError) as error:
        raise QuantUIError(
            f"The job could not write or read a file ({error}). Check that {output} and the Hub's cache have "
            "free space and are writable."
        ) from error
    finally:
        lock.release()
        discard_partial(output, keep_folder=existed)


def discard_partial(output: Path, keep_folder: bool = False) -> None:
    """Remove what an unfinished job left, unless that job is still running."""
    if not (output / PARTIAL).is_dir():
        return
    with suppress(Timeout, OSError):
        with _lock(output):
            pass
        shutil.rmtree(output / PARTIAL)
        if not keep_folder:
            output.rmdir()  # Fails, as it should, when the folder holds anything else.


def _lock(output: Path) -> FileLock:
    return FileLock(output / PARTIAL / "lock", timeout=0)
