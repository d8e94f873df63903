"""Where uploaded files lie, and for how long."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantui import paths
from quantui.jobs.forms import StoredForms

_UNUSED_SECONDS = 86_400
_SWEEP_SECONDS = 3600


@contextmanager
def upload_folder(public: bool) -> Iterator[None]:
    """Gradio's own is shared with the machine's other users, and is emptied when the app stops."""
    with ExitStack() as stack:
        if public:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quantui-"))).resolve()
        else:
            folder = paths.home() / "uploads"
            folder.mkdir(mode=0o700, exist_ok=True)
        os.environ["GRADIO_TEMP_DIR"] = str(folder)
        closing = threading.Event()
        stack.callback(closing.set)

        def sweep() -> None:
            while not closing.is_set():
                _remove_unused(folder, set() if public else _in_use())
                closing.wait(_SWEEP_SECONDS)

        threading.Thread(target=sweep, name="uploads", daemon=True).start()
        yield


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
