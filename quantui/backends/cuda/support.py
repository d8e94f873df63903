"""Whether the `cuda` backend can run on this machine, and run a given model. It needs no torch."""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from quantui.core.scheme import GROUP_SIZES
from quantui.hardware.gpu import Gpu
from quantui.models.spec import ModelSpec

NOT_RUN_ON_HARDWARE = "The CUDA path has not run on hardware: its kernels have only been interpreted and compiled."

_OLDEST_CAPABILITY = (8, 0)  # The first with bf16 tensor cores.
_MAX_HEAD_DIM = 256  # Also kMaxHeadDim in kernels/types.h.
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


def needs_transformers(spec: ModelSpec, config: Mapping[str, Any]) -> str:
    """Why neither the GPU's decoder nor the native one has this model's operations, or an empty string."""
    if not spec.like_llama:
        return "It has kernels for Llama, Mistral, Qwen2 and Qwen3 alone."
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        return f"It does not have the {activation} activation."
    if spec.head_dim > _MAX_HEAD_DIM:
        return f"It takes attention heads up to {_MAX_HEAD_DIM} wide, not {spec.head_dim}."
    return ""


def model_obstacle(spec: ModelSpec, config: Mapping[str, Any]) -> str:
    if reason := needs_transformers(spec, config):
        return reason
    if spec.experts:
        return "It has no kernels for a mixture of experts."
    for _, columns in spec.block_shapes().values():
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
