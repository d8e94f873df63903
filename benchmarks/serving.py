"""`quantui serve` on a free port of loopback, for as long as a benchmark needs it."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from measure import QUANTUI


@contextmanager
def serving(model: str) -> Iterator[tuple[str, psutil.Process]]:
    """Gives its URL, which ends in /v1."""
    with subprocess.Popen([*QUANTUI, "serve", model, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (url := re.search(r"http://\S+", opening := server.stdout.readline())):
                sys.exit("The server did not start.")
            print(opening, end="")
            yield url[0], psutil.Process(server.pid)
        finally:
            server.terminate()
