"""The standard job on a real Ray cluster of one-core nodes, on loopback.

    python benchmarks/scaling.py quality --calibration wikitext2-valid.txt --text wikitext2-test.txt --judge judge.py
    python benchmarks/scaling.py speed --calibration wikitext2-valid.txt [--blocks N]

`quality` scores a local run, one on two nodes, and one that has a worker killed midway. See quality.py for the judge.
`speed` times one worker and two, and holds the cost model against both. It needs an idle machine with two cores.
Each fails if it misses a target.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import psutil
import ray
from cost_model import Rates, dense_block
from loopback import add_node, loopback_cluster, workers_on
from measure import Rows, Target, judge_targets, print_table, run
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from safetensors.torch import save_file

import quantui
from quantui.backends.in_torch import torch_kernels
from quantui.core.progress import Progress
from quantui.core.tracker import QUANTIZING
from quantui.distributed import worker_group
from quantui.distributed.connection import connected
from quantui.distributed.options import ClusterOptions
from quantui.distributed.serialization import CPU
from quantui.formats.reader import Checkpoint
from quantui.models.streamed import StreamedModel
from quantui.sources.side_files import copy_side_files

MODELS = {"quality": "HuggingFaceTB/SmolLM2-135M-Instruct", "speed": "HuggingFaceTB/SmolLM2-360M-Instruct"}
RUNS = ("local", "two-nodes", "killed")
SAMPLES, LENGTH = 32, 512
JOB = {"samples": SAMPLES, "length": LENGTH, "group_size": 64, "device": "cpu", "threads": 1, "report": False}
TEST_BYTES = 1 << 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=MODELS)
    parser.add_argument("--model")
    parser.add_argument("--blocks", type=int, help="cut the model down to its first blocks")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--judge", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for quality's results and scores")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS, help="the others' scores are read from --keep")
    args = parser.parse_args()
    if args.what == "quality" and not (args.text and args.judge):
        parser.error("quality needs --text and --judge")

    with tempfile.TemporaryDirectory() as scratch:
        model = args.model or MODELS[args.what]
        args.model = first_blocks(model, args.blocks, Path(scratch, "model")) if args.blocks else model
        targets = list(
            quality(args, args.keep or Path(scratch)) if args.what == "quality" else speed(args, Path(scratch))
        )
    judge_targets(targets)


class Job:
    """Runs one, and notes the clock and loopback's traffic at the end of each block."""

    def __init__(
        self,
        args: argparse.Namespace,
        output: Path,
        address: str | None,
        at_half: Callable[[float], None] | None = None,
    ) -> None:
        self._marks: dict[int, tuple[float, int]] = {}
        self._at_half = at_half
        started, driver = time.monotonic(), time.process_time()
        with patch.object(worker_group.logger, "warning", wraps=worker_group.logger.warning) as losses:
            result = quantui.quantize(
                args.model, output, calibration=args.calibration, ray=address, on_progress=self._note, **JOB
            )
        assert not result.warnings, result.warnings  # Such as that a worker was left out.
        self.losses = losses.call_count
        self.seconds, self.driver_seconds = time.monotonic() - started, time.process_time() - driver
        print(f"{output.name}: {self.seconds:.1f} s, driver {self.driver_seconds:.1f} s", file=sys.stderr)
        print("Each block's seconds and bytes:", np.round(self.each_block(0), 2), self.each_block(1), file=sys.stderr)

    def each_block(self, column: int) -> list[float]:
        return [after[column] - before[column] for before, after in pairwise(self._marks.values())]

    def _note(self, progress: Progress) -> None:
        if progress.stage == QUANTIZING and progress.done not in self._marks:
            loopback = next(each for name, each in psutil.net_io_counters(pernic=True).items() if name.startswith("lo"))
            self._marks[progress.done] = time.monotonic(), loopback.bytes_sent
            if self._at_half and progress.done == progress.total // 2:
                self._at_half(self.each_block(0)[-1])


def quality(args: argparse.Namespace, folder: Path) -> Iterator[Target]:
    for name in args.runs:
        with nullcontext() if name == "local" else loopback_cluster(nodes=2) as cluster:
            at_half = partial(kill_within_a_block, cluster) if name == "killed" else None
            job = Job(args, folder / name, cluster and cluster.address, at_half)
        score = run([sys.executable, args.judge, folder / name, "--source", args.model, "--text", args.text])
        (folder / f"{name}.json").write_text(json.dumps(score.json() | {"losses": job.losses}))
    scores = {name: json.loads(path.read_text()) for name in RUNS if (path := folder / f"{name}.json").exists()}
    print_table({name: {"KL": score["kl"], "top-1": score["top1"]} for name, score in scores.items()})
    for name in sorted(scores.keys() - {"local"}):
        yield Target(f"{name}: workers lost", scores[name]["losses"], *[int(name == "killed")] * 2)
        yield Target(f"{name}: KL over local's", scores[name]["kl"] / scores["local"]["kl"], 0.97, 1.03)


def kill_within_a_block(cluster: Cluster, block_seconds: float) -> None:
    (worker,) = workers_on(*cluster.worker_nodes)
    threading.Timer(block_seconds / 2, worker.kill).start()


def speed(args: argparse.Namespace, folder: Path) -> Iterator[Target]:
    checkpoint = Checkpoint.open(args.model)
    config = checkpoint.config
    # So that the first job is not charged for the driver's imports, or for building the kernels.
    import_module("quantui.pipeline.job")
    checkpoint.tokenizer(), StreamedModel(checkpoint, CPU), torch_kernels(CPU)
    with loopback_cluster(nodes=1) as cluster:
        jobs = {1: Job(args, folder / "one", cluster.address)}
        add_node(cluster)
        jobs[2] = Job(args, folder / "two", cluster.address)
        link = link_rate(cluster)
    block, blocks = dense_block(config, SAMPLES, LENGTH), config["num_hidden_layers"]
    # The rate of arithmetic is fitted to one worker's blocks, so only the figures for two are predictions.
    rates = Rates(1, link, disk_rate(folder), blocks * block.weights / jobs[1].driver_seconds, one_machine=True)
    working = median(jobs[1].each_block(0)) - rates.seconds(block, 1)["handover"]
    rates = replace(rates, multiply_adds=(block.shared + block.repeated) / working)
    rows: Rows = {}
    for workers, job in jobs.items():
        parts = replace(rates, one_machine=workers == 1).seconds(block, workers)
        rows[f"{workers} on Ray"] = {
            "job, s": job.seconds,
            "outside blocks, s": job.seconds - sum(job.each_block(0)),
            "driver's CPU, s": job.driver_seconds,
            "block, s": median(job.each_block(0)),
            **{f"model: {name}, s": seconds for name, seconds in parts.items()},
            "loopback, MB": median(job.each_block(1)) / 1e6,
            # The first worker shares the driver's node.
            "model: loopback, MB": (workers * block.exchanged(workers) + (1 - 1 / workers) * block.streams) / 1e6,
        }
    print(block, rates, sep="\n")
    print_table(rows)
    one, two = rows.values()
    yield Target("whole job: one worker's time over two's", one["job, s"] / two["job, s"], least=1.6)
    yield Target("a block: one worker's time over two's", one["block, s"] / two["block, s"], least=1.6)
    yield Target("two workers: modelled time over measured", two["model: block, s"] / two["block, s"], 0.8, 1.2)
    yield Target(
        "two workers: modelled bytes over measured", two["model: loopback, MB"] / two["loopback, MB"], 0.9, 1.1
    )


def link_rate(cluster: Cluster) -> float:
    """Bytes a second, from a process on one node into the memory of a process on another."""
    (node,) = cluster.worker_nodes
    make = ray.remote(lambda: np.ones(TEST_BYTES, np.uint8))
    make = make.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.node_id, soft=False))
    with connected(ClusterOptions(cluster.address)):
        return TEST_BYTES / median(timed(lambda: ray.get(make.remote()).copy()) for _ in range(7))


def disk_rate(folder: Path) -> float:
    def write() -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(data)
            os.fsync(file)

    data = os.urandom(TEST_BYTES)
    return TEST_BYTES / median(timed(write) for _ in range(5))


def timed(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def first_blocks(model: str, count: int, folder: Path) -> Path:
    checkpoint = Checkpoint.open(model)
    folder.mkdir()
    copy_side_files(checkpoint.folder, folder)
    kept = (name for name in checkpoint.tensors if ".layers." not in name or int(name.split(".")[2]) < count)
    save_file({name: checkpoint.tensor(name) for name in kept}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"num_hidden_layers": count}))
    return folder


if __name__ == "__main__":
    main()
