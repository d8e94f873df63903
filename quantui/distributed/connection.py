"""Joins a Ray cluster, or starts one that only this machine can reach."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ray

from quantui.core.errors import QuantUIError
from quantui.distributed.request import AUTO, LOCAL, Request
from quantui.hardware.cpu import choose_threads
from quantui.hardware.gpu import probe_gpus

LOOPBACK = "127.0.0.1"
# Ray asks a cloud's metadata server about any TPU that it finds.
PRIVATE_NODE: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes that start within it listen on loopback alone, and contact no other host. Ray has no option for that."""
    # Ray's usual niceness of 15 would leave a job a thirtieth of a core that some other program wants too.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    with (
        patch.dict(os.environ, settings),
        # Otherwise Ray replaces 127.0.0.1 with the address that leads to the internet.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage statistics both off, this process still probes three clouds' metadata servers.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connected(request: Request) -> Iterator[None]:
    if ray.is_initialized():
        if request.address not in (AUTO, ray.get_runtime_context().gcs_address):
            raise QuantUIError("This program is already connected to a Ray cluster. Give `auto` to use that one.")
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray takes the signal over, and never returns it.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        # When one worker's failure has been reported, Ray would print a traceback for each of the others'.
        stack.enter_context(patch.dict(os.environ, RAY_IGNORE_UNHANDLED_ERRORS="1"))
        stack.callback(ray.shutdown)
        try:
            _start(request) if request.address == LOCAL else _join(request.address)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise QuantUIError(
                f"Ray could not use the cluster `{request.address}`: {' '.join(str(error).split())} "
                "Check it with `ray status`. Every machine needs the same Python, Ray and token."
            ) from error
        yield


def _start(request: Request) -> None:
    cores, gpus = max(choose_threads(None), choose_threads(request.threads)), len(probe_gpus()[0])
    with on_loopback():
        ray.init(LOCAL, num_cpus=cores, num_gpus=gpus, _node_ip_address=LOOPBACK, **PRIVATE_NODE, **_QUIET)


def _join(address: str) -> None:
    with ExitStack() as stack:
        # One try: Ray's twenty would take minutes on a port that some other program holds.
        stack.enter_context(patch.dict(os.environ, RAY_gcs_server_port_wait_time_s="1"))
        if address.rpartition(":")[0] in (LOOPBACK, "localhost", "[::1]"):
            stack.enter_context(on_loopback())
        ray.init(address, **_QUIET)
