"""The device and the threads that a job will use."""

import re
from typing import TYPE_CHECKING

from quantui.backends.cuda.support import machine_obstacle, usable_gpus
from quantui.core.errors import QuantUIError
from quantui.hardware.gpu import Gpu, probe_gpus

if TYPE_CHECKING:
    import torch


def choose_device(device: str, needed_bytes: int = 0) -> Gpu | None:
    """The GPU that `device` stands for, or None for the CPU. `auto` takes the emptiest GPU, if it has the room."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device.strip().lower())
    if not match:
        raise QuantUIError(f"There is no device named {device!r}. Choose auto, cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return None
    gpus, why_none = probe_gpus()
    wanted = [gpu for gpu in gpus if match[1] is None or gpu.index == int(match[1])]
    best = max(wanted, key=lambda gpu: gpu.free_bytes, default=None)
    if match[0] == "auto":
        return best if best and best.free_bytes >= needed_bytes else None
    if best is None:
        reason = why_none or f"The GPUs here are {', '.join(device_name(gpu) for gpu in gpus)}."
        raise QuantUIError(f"The device {match[0]} is not available. {reason} Choose auto or cpu.")
    return best


def device_name(gpu: Gpu | None) -> str:
    return gpu.device if gpu else "cpu"


def chat_gpus() -> list[Gpu]:
    """Those that the `cuda` backend could use."""
    gpus, why_none = probe_gpus()
    return [] if machine_obstacle(gpus, why_none) else usable_gpus(gpus)


def torch_device(name: str, threads: int) -> "torch.device":
    import torch

    torch.set_num_threads(threads)
    return torch.device(name)
