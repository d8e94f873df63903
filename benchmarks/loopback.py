"""A real Ray cluster of one-core nodes that only this machine can reach."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import psutil
from ray._private.node import Node
from ray.cluster_utils import Cluster

from quantui.distributed.connection import PRIVATE_NODE, LocalNode, on_loopback

_STORE_BYTES = 1 << 30


@contextmanager
def loopback_cluster(nodes: int) -> Iterator[Cluster]:
    """Within the block, this process and its children hold the cluster's token."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch.dict(os.environ, RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(32)),
    ):
        cluster = Cluster(shutdown_at_exit=True)
        try:
            for _ in range(nodes):
                add_node(cluster)
            yield cluster
        finally:
            cluster.shutdown()


def add_node(cluster: Cluster) -> Node:
    with on_loopback(), patch.object(Node, "start_api_server", LocalNode.start_api_server):
        return cluster.add_node(object_store_memory=_STORE_BYTES, **PRIVATE_NODE)


def processes_on(node: Node) -> list[psutil.Process]:
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [raylet, *raylet.children(recursive=True)]


def workers_on(node: Node) -> list[psutil.Process]:
    """QuantUI's, by the title that Ray gives their processes."""
    found = []
    for process in processes_on(node):
        try:
            found += [process] * "".join(process.cmdline()).startswith("ray::RayWorker")
        except psutil.NoSuchProcess:
            continue
    return found
