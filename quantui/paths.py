"""Where QuantUI keeps its state, and where its bundled files are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def home() -> Path:
    """The folder for jobs, results and built kernels."""
    return Path(os.environ.get("QUANTUI_HOME") or "~/.quantui").expanduser().resolve()


def bundled(folder: str) -> Path:
    """`assets` or `kernels`: inside the package when installed from a wheel, beside it in a checkout."""
    installed = _PACKAGE / "_bundled" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def typed_path(text: str | Path) -> Path:
    """A path as a person types or pastes it: with `~`, and perhaps stray spaces or quotes."""
    return Path(os.path.expanduser(unquote(text) if isinstance(text, str) else text))  # noqa: PTH111


def unquote(text: str) -> str:
    return text.strip().strip("\"'“”‘’").strip()
