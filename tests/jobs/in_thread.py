"""A stand-in for `Child` that runs its function in a thread, since a process takes seconds to import torch."""

import multiprocessing
import os
import threading
from contextlib import suppress
from types import SimpleNamespace

from quantui.core.child import Child, report_failure
from quantui.core.errors import QuantUIError
from quantui.engine import model


class ThreadChild(Child):
    def __init__(self, target, *args, memory_remedy):
        def run():
            with theirs, suppress(OSError, EOFError):
                try:
                    target(theirs, *args)
                except QuantUIError as error:
                    report_failure(theirs, error, memory_remedy)

        self._connection, theirs = multiprocessing.Pipe()
        self._thread = threading.Thread(target=run, daemon=True)
        self._process = SimpleNamespace(join=self._thread.join, is_alive=self._thread.is_alive, exitcode=1)
        self.pid = os.getpid()
        self._thread.start()

    def kill(self):
        self._connection.close()
        self._thread.join()


def run_children_in_threads(monkeypatch):
    """Returns a list that gains the name and options of each model that a chat loads."""
    loads, one_at_a_time, load = [], threading.Lock(), model.load

    def noted(name, **options):
        with one_at_a_time:  # transformers cannot be imported from two threads at once.
            loads.append((name, options))
            return load(name, **options)

    monkeypatch.setattr(model, "load", noted)
    for module in ("chat_worker", "tasks", "prompts"):
        monkeypatch.setattr(f"quantui.jobs.{module}.Child", ThreadChild)
    return loads
