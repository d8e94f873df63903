"""Joins a Ray cluster, or starts one that only this machine can reach."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams

from quantui.core.environment import environment
from quantui.core.errors import QuantUIError
from quantui.distributed.options import AUTO, LOCAL, ClusterOptions
from quantui.hardware.cpu import choose_threads
from quantui.hardware.gpu import probe_gpus

LOOPBACK = "127.0.0.1"
# Ray asks a cloud's metadata server about any TPU that it finds.
PRIVATE_NODE: dict[str, Any] = {
    "node_ip_address": LOOPBACK,
    "include_dashboard": False,
    "no_monitor": True,
    "resources": {"TPU": 0},
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


class LocalNode(Node):
    """The head of a cluster of one machine. `ray.init` has no option that keeps its own from contacting others."""

    def start_api_server(self, **options: object) -> None:
        """None is started: even with the dashboard and usage statistics off, it probes clouds' metadata servers."""


@contextmanager
def on_loopback() -> Iterator[None]:
    """Within the block, Ray does not replace 127.0.0.1 with the address that leads to the internet."""
    # This process's copy of the first variable, which Ray read when it was imported.
    enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        # Ray's usual niceness of 15 would leave a job a thirtieth of a core that some other program wants too.
        with environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0"):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = enabled


@contextmanager
def connected(options: ClusterOptions) -> Iterator[None]:
    if ray.is_initialized():
        if options.address not in (AUTO, ray.get_runtime_context().gcs_address):
            raise QuantUIError("This program is already connected to a Ray cluster. Give `auto` to use that one.")
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray takes the signal over, and never returns it.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        # When one worker's failure has been reported, Ray would print a traceback for each of the others'.
        stack.enter_context(environment(RAY_IGNORE_UNHANDLED_ERRORS="1"))
        try:
            stack.enter_context(_local_cluster(options) if options.address == LOCAL else _joined(options.address))
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise QuantUIError(
                f"Ray could not use the cluster `{options.address}`: {' '.join(str(error).split())} "
                "Check it with `ray status`. Every machine needs the same Python, Ray and token."
            ) from error
        yield


@contextmanager
def _local_cluster(options: ClusterOptions) -> Iterator[None]:
    cores, gpus = max(choose_threads(None), choose_threads(options.threads)), len(probe_gpus()[0])
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    with ExitStack() as stack:
        with on_loopback():
            # The reaper ends the node's processes if this one is killed.
            parameters = RayParams(num_cpus=cores, num_gpus=gpus, **PRIVATE_NODE)
            node = LocalNode(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True)
            stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True)
            stack.callback(node.destroy_external_storage)
            stack.callback(ray.shutdown)
            ray.init(node.address, **_QUIET)
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    is_local = address.rpartition(":")[0] in (LOOPBACK, "localhost", "[::1]")
    try:
        # One try: Ray's twenty would take minutes on a port that some other program holds.
        with environment(RAY_gcs_server_port_wait_time_s="1"), on_loopback() if is_local else nullcontext():
            ray.init(address, **_QUIET)
        yield
    finally:
        ray.shutdown()
