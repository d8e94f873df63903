"""How many workers a cluster has room for, and what each may use."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.distributed.options import ClusterOptions


@dataclass(frozen=True)
class WorkerResources:
    node: str
    host: str
    local_rank: int
    local_world_size: int
    """The workers on its node, itself included."""
    cores: int
    gpu: bool


def allocate_workers(nodes: Iterable[Mapping[str, Any]], options: ClusterOptions) -> list[WorkerResources]:
    """One for each GPU. Without any, one for each node, or for each `threads` of its cores. `nodes` are Ray's."""
    alive = [node for node in nodes if node["Alive"]]
    device = options.device.strip().lower()
    on_gpus = device != "cpu" and any(node["Resources"].get("GPU", 0) >= 1 for node in alive)
    if device.startswith("cuda") and not on_gpus:
        raise QuantUIError("The Ray cluster has no GPU. Add a machine that has one, or choose the auto device.")
    workers = []
    for node in alive:
        cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        each = min(cores, options.threads or cores)
        count = gpus if on_gpus else cores // max(1, each)
        node_id, host = node["NodeID"], node["NodeManagerHostname"]
        for rank in range(count):
            workers.append(WorkerResources(node_id, host, rank, count, min(each, cores // count), on_gpus))
    if not workers:
        raise QuantUIError("No machine of the Ray cluster offers a core. Add one with `ray start --address`.")
    return workers
