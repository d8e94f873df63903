"""Calls into transformers from a process that must stay free of torch, as the web process and the plan must."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from quantui.core.errors import QuantUIError
from quantui.core.start_up import collect_seldom

_SECONDS = 300
_Result = TypeVar("_Result")


def call_in_subprocess(function: Callable[..., _Result], *arguments: Any, failure: str, torch: bool = True) -> _Result:
    """In a child, unless this process has torch already. `failure` is the message if the child dies or takes too long.

    Without `torch`, the child hides it from transformers, which then starts in a third of the time.
    """
    if "torch" in sys.modules:
        return function(*arguments)
    hide = "" if torch else "sys.modules['torch'] = None; "
    start = f"import sys; sys.path.insert(0, sys.argv[1]); {hide}from {__name__} import main; main()"
    command = [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])]
    try:  # Both pickles are our own, and pass through a pipe.
        call = pickle.dumps((function, arguments))
        done = subprocess.run(command, input=call, capture_output=True, timeout=_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        raise QuantUIError(failure) from error
    result, refusal = pickle.loads(done.stdout)
    if refusal:
        raise QuantUIError(refusal)
    return result


def main() -> None:
    collect_seldom()
    channel, sys.stdout = sys.stdout.buffer, sys.stderr  # A model's own code may print.
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        pickle.dump((function(*arguments), None), channel)
    except QuantUIError as error:
        pickle.dump((None, str(error)), channel)
    channel.flush()
    os._exit(0)  # The caller waits for the end, and unloading torch would take most of a second.
