"""Which backends can run here, and why the others cannot."""

import functools
from dataclasses import dataclass

from quantui.backends.cuda.support import NOT_RUN_ON_HARDWARE, machine_obstacle, self_test_problem
from quantui.backends.library import NATIVE_BACKENDS, native_problem
from quantui.core.errors import QuantUIError
from quantui.hardware.gpu import probe_gpus

_FASTEST_FIRST = ("cuda", *NATIVE_BACKENDS, "torch")
BACKEND_NAMES = ("auto", *_FASTEST_FIRST)
"""What a `backend` argument may be."""


@dataclass(frozen=True)
class BackendStatus:
    name: str
    available: bool
    reason: str
    """Why it is not available; empty when it is."""
    note: str = ""


def list_backends() -> list[BackendStatus]:
    """Every backend, fastest first. In a checkout, the first call ever builds the kernels."""
    cuda = _problem("cuda") or self_test_problem()
    others = (BackendStatus(name, not _problem(name), _problem(name)) for name in _FASTEST_FIRST[1:])
    return [BackendStatus("cuda", not cuda, cuda, NOT_RUN_ON_HARDWARE), *others]


def choose_backend(name: str) -> str:
    """The backend that `name` stands for. Refuses one that cannot run here. `cuda` has its self-test at loading."""
    if name not in BACKEND_NAMES:
        raise QuantUIError(f"There is no backend named {name!r}. Choose one of {', '.join(BACKEND_NAMES)}.")
    if name == "auto":
        return next(candidate for candidate in _FASTEST_FIRST if not _problem(candidate))
    if problem := _problem(name):
        raise QuantUIError(f"The {name} backend is not available. {problem} Choose auto for the fastest that is.")
    return name


@functools.cache
def _problem(name: str) -> str:
    if name == "cuda":
        return machine_obstacle(*probe_gpus())
    return "" if name == "torch" else native_problem(name)
