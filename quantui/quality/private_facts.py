"""What a result must not hold, since it names this machine's folders or quotes its texts. It stays in the home."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantui import paths
from quantui.durable import replacing
from quantui.errors import QuantUIError

_VERSION = 1


def keep_private_facts(result_id: str, facts: dict[str, Any]) -> None:
    path = _path(result_id)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps({"version": _VERSION, **facts}, indent=1).encode())
    except OSError as error:
        raise QuantUIError(
            f"Where the result comes from cannot be saved in {path.parent} ({error.strerror}). "
            "Free some disk space, or set QUANTUI_HOME to a folder that you can write to. Then run it again."
        ) from error


def read_private_facts(result_id: str) -> dict[str, Any]:
    """Empty for a result that was made with another home."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        facts = json.loads(_path(result_id).read_bytes())
        if facts.pop("version") == _VERSION:
            return facts
    return {}


def drop_private_facts(result_id: str) -> None:
    _path(result_id).unlink(missing_ok=True)


def _path(result_id: str) -> Path:
    return paths.home() / "private" / f"{result_id}.json"
