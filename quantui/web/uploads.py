"""Where uploaded files lie, and for how long."""

import hmac
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantui.core import paths
from quantui.jobs.forms import StoredForms

_VARIABLE = "GRADIO_TEMP_DIR"
_PLACE = re.compile(r"[0-9a-f]{64}/[^/\\:]+")
_UNUSED_SECONDS = 86_400
_SWEEP_SECONDS = 3600
_NAMING_KEY = secrets.token_bytes()  # So that nobody can work out where another's copy lies.


@contextmanager
def upload_folder(public: bool) -> Iterator[None]:
    """Gradio's own is shared with the machine's other users, and is emptied when the app stops."""
    folder, closing = paths.home() / ("visitor-uploads" if public else "uploads"), threading.Event()
    if public:  # Only the app that took them knew whose they were.
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    os.environ[_VARIABLE] = str(folder)

    def sweep() -> None:
        while not closing.is_set():
            _remove_unused(folder, set() if public else _in_use())
            closing.wait(_SWEEP_SECONDS)

    threading.Thread(target=sweep, name="uploads", daemon=True).start()
    try:
        yield
    finally:
        closing.set()
        if public:
            shutil.rmtree(folder, ignore_errors=True)


def uploaded_file(place: str) -> Path | None:
    """`place` is the last two parts of an upload's path, as a form keeps it. It may come from the browser."""
    file = Path(os.environ[_VARIABLE], place)
    return file if _PLACE.fullmatch(place) and os.path.isfile(file) else None  # noqa: PTH113 - it never raises.


def upload_again(file: Path) -> str:
    """A copy of a job's file that an upload field can hold. There is only one, since no quota counts it."""
    copy = Path(os.environ[_VARIABLE], hmac.digest(_NAMING_KEY, bytes(file), "sha256").hex(), file.name)
    copy.parent.mkdir(exist_ok=True)
    os.utime(copy.parent)  # The sweep goes by its age.
    if not copy.exists() or copy.stat().st_size != file.stat().st_size:
        shutil.copy(file, copy)
    return str(copy)


def _in_use() -> set[str]:
    files = (value for form in StoredForms().all() for value in form.values() if isinstance(value, dict))
    return {Path(name).parts[0] for value in files for name in value.get("uploads", ())}


def _remove_unused(folder: Path, used: set[str]) -> None:
    for entry in folder.glob("*"):
        with suppress(OSError):
            if entry.name not in used and time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                if entry.is_dir():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
