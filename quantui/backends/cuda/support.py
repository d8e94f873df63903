"""Whether the `cuda` backend can run on this machine, and run a given model. It needs no torch."""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from quantui.core.scheme import GROUP_SIZES
from quantui.hardware.gpu import Gpu
from quantui.models.graph import Experts, Input, Linear, Mlp, Node, Norm, Remember
from quantui.models.spec import ModelSpec

NOT_RUN_ON_HARDWARE = "The CUDA path has not run on hardware: its kernels have only been interpreted and compiled."

_OLDEST_CAPABILITY = (8, 0)  # The first with bf16 tensor cores.
_WIDEST_VALUE, _WIDEST_REST = 512, 64  # What attention's tiles have shared memory for.
_SELF_TEST_SECONDS = 180


def usable_gpus(gpus: Iterable[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if gpu.capability >= _OLDEST_CAPABILITY]


def machine_obstacle(gpus: list[Gpu], why_none: str) -> str:
    """From what `probe_gpus` found: why there is no point in a self-test, or an empty string."""
    if not gpus:
        return why_none
    if not usable_gpus(gpus):
        major, minor = gpus[0].capability
        return f"{gpus[0].name} has compute capability {major}.{minor}, and the kernels need 8.0 (Ampere) or later."
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. It comes with torch's CUDA builds for Linux and WSL."
    return ""


def model_obstacle(spec: ModelSpec, context: int) -> str:
    """Which operation or size of this model the backend lacks, or an empty string."""
    if isinstance(spec.graph, str):
        return spec.graph
    if (steady := spec.steady_positions) and min(context, spec.max_positions) > steady:
        return f"Its RoPE frequencies change past a context of {steady:,} tokens."
    *body, last = spec.graph.nodes
    if not (isinstance(last.operation, Norm) and last.operation.size == last.width and body[-1].block < last.block):
        return "It takes nothing but a norm between the last block and the head."
    return next(filter(None, map(_node_obstacle, body)), "") or _width_obstacle(last.width)


def _node_obstacle(node: Node) -> str:
    match node.operation:
        case Input():
            return "It takes no input but tokens."
        case Linear():
            return _width_obstacle(node.inputs[0].width)
        case Mlp(down=down):
            return _width_obstacle(node.inputs[0].width) or _width_obstacle(down.shape[1])
        case Experts(inner=inner):
            return _width_obstacle(node.width) or _width_obstacle(inner)
        case Remember(value_dim=size) if size > _WIDEST_VALUE:
            return f"It takes attention heads up to {_WIDEST_VALUE} wide, not {size}."
        case Remember(key_dim=key_dim, value_dim=size) if key_dim > size + _WIDEST_REST:
            return f"It takes keys up to {_WIDEST_REST} wider than their values, not {key_dim - size}."
    return ""


def _width_obstacle(columns: int) -> str:
    if columns % min(GROUP_SIZES):
        return f"It takes layers whose input width is a multiple of {min(GROUP_SIZES)}, not {columns}."
    return ""


@functools.cache
def self_test_problem() -> str:
    """Runs the self-test in a process of its own, which gives its memory back."""
    command, root = [sys.executable, "-m", "quantui.backends.cuda.selftest"], Path(__file__).parents[3]
    try:
        test = subprocess.run(
            command, cwd=root, capture_output=True, text=True, timeout=_SELF_TEST_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"Its self-test did not end in {_SELF_TEST_SECONDS} s. Check the GPU with nvidia-smi."
    if test.returncode:
        last_words = test.stderr.strip().rpartition("\n")[2]
        return f"Its self-test crashed with status {test.returncode}. {last_words}".strip()
    return test.stdout.strip()
