"""Surveys a model once, and apart if this process has no torch: the web process must stay small."""

import threading
from typing import TYPE_CHECKING

from quantui.core.subprocess_call import call_in_subprocess
from quantui.sources.source import Source, fetch_side_files

if TYPE_CHECKING:
    from quantui.models.spec import ModelSpec

_REMEMBERED = 8
_known: dict[int, "ModelSpec"] = {}
_lock = threading.Lock()


def surveyed(source: Source, listed: bool = False) -> "ModelSpec":
    key = hash((repr(source.config), source.trust_remote_code and source.name, *source.tensors.items()))
    with _lock:
        if key not in _known:
            if source.trust_remote_code:
                fetch_side_files(source)
            failure = (
                f"transformers could not build {source.name} in the time and memory at hand. Check the sizes in "
                "its config.json, or close other programs."
            )
            _known[key] = call_in_subprocess(_here, source, listed, failure=failure)
        _known[key] = found = _known.pop(key)
        for oldest in list(_known)[:-_REMEMBERED]:
            del _known[oldest]
        return found


def _here(source: Source, listed: bool) -> "ModelSpec":
    from quantui.models.survey import survey

    return survey(source, listed)
