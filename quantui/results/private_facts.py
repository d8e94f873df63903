"""What a result must not hold, since it names this machine's folders or quotes its texts. It stays in the home."""

import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantui.core import paths
from quantui.core.atomic_files import atomic_write
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.stored_json import read_versioned

_VERSION = 3  # Version 2 added the reports of a result's several sizes, and 3 a base and a task.


def new_result_id() -> str:
    return secrets.token_hex(16)


def keep_private_facts(result_id: str, facts: dict[str, Any]) -> None:
    _write(_path(result_id), json.dumps({"version": _VERSION, **facts}, indent=1).encode())


def keep_seen_text(result_id: str, seen: bytes) -> None:
    """Hashes of the calibration text, by which a guess at that text could be confirmed."""
    if seen:
        _write(_path(result_id, "seen"), seen)


def read_seen_text(result_id: str) -> bytes:
    with suppress(OSError):
        return _path(result_id, "seen").read_bytes()
    return b""


def read_private_facts(result_id: str) -> dict[str, Any]:
    """Empty for a result that was made with another home."""
    with suppress(OSError, ValueError):
        return read_versioned(_path(result_id), _VERSION)
    return {}


def drop_private_facts(result_id: str) -> None:
    for kind in ("json", "seen"):
        _path(result_id, kind).unlink(missing_ok=True)


def make_room() -> str:
    return remedy(
        command="Free some disk space, or set QUANTUI_HOME to a folder that you can write to.",
        page="Free some disk space, for example by deleting results in the Models tab.",
    )


def _path(result_id: str, kind: str = "json") -> Path:
    return paths.home() / "private" / f"{result_id}.{kind}"


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        cause = f"Where the result comes from cannot be saved in {path.parent} ({error.strerror})."
        raise QuantUIError(f"{cause} {make_room()} Then try again.") from error
