"""Surveys a model once, and apart if this process has no torch: the web process must stay small."""

import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from quantui.checkpoint.source import Source, fetch_side_files
from quantui.errors import QuantUIError

if TYPE_CHECKING:
    from quantui.families.architecture import Architecture

_REMEMBERED = 8
_SECONDS = 300
_known: dict[int, "Architecture"] = {}
_lock = threading.Lock()


def surveyed(source: Source) -> "Architecture":
    key = hash((repr(source.config), source.trust_remote_code and source.name, *source.tensors.items()))
    with _lock:
        if key not in _known:
            if source.trust_remote_code:
                fetch_side_files(source)
            _known[key] = _here(source) if "torch" in sys.modules else _apart(source)
        _known[key] = found = _known.pop(key)
        for oldest in list(_known)[:-_REMEMBERED]:
            del _known[oldest]
        return found


def _here(source: Source) -> "Architecture":
    from quantui.families.survey import survey

    return survey(source)


def _apart(source: Source) -> "Architecture":
    """Both pickles are our own, and pass through a pipe."""
    start = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import answer; answer()"
    command = [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])]
    try:
        done = subprocess.run(command, input=pickle.dumps(source), capture_output=True, timeout=_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        raise QuantUIError(
            f"transformers could not build {source.name} in the time and memory at hand. Check the sizes in "
            "its config.json, or close other programs."
        ) from error
    found = pickle.loads(done.stdout)
    if isinstance(found, str):
        raise QuantUIError(found)
    return found


def answer() -> None:
    channel, sys.stdout = sys.stdout.buffer, sys.stderr  # A model's own code may print.
    try:
        pickle.dump(_here(pickle.load(sys.stdin.buffer)), channel)
    except QuantUIError as error:
        pickle.dump(str(error), channel)
    channel.flush()
