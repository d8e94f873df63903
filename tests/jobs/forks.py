"""Children forked from a server that has imported torch and transformers, which spares each of them seconds.

Users' children are spawned: such a server would hold its memory for good, and a fork cannot use CUDA once it is
initialized. `python -m tests.jobs.forks` is the `quantui` command with forked children.
"""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

from quantui.core import child

_PRELOADED = [
    "quantui.cli.main",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
_spawned_main = child._main


def _forked_main(variables, *arguments):
    os.environ.clear()
    os.environ.update(variables)
    _spawned_main(*arguments)


class _Forks:
    """A child gets its parent's variables of the moment, as a spawned one does, and not the server's."""

    Pipe = staticmethod(multiprocessing.Pipe)

    @staticmethod
    def Process(target, args, daemon):
        context = multiprocessing.get_context("forkserver")
        return context.Process(target=_forked_main, args=(dict(os.environ), *args), daemon=daemon)


@contextmanager
def forked_children():
    """What a library reads from the environment as it is imported, such as the Hub's address, stays as it first was."""
    if sys.platform != "linux":  # macOS's libraries do not survive a fork, and Windows has none.
        yield
        return
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()
    with patch.object(child, "_CONTEXT", _Forks):
        yield


if __name__ == "__main__":
    from quantui.cli.main import main

    with forked_children():
        raise SystemExit(main())
