"""The whole probe in one call."""

from dataclasses import dataclass

from quantui.hardware.cpu import Cpu, probe_cpu
from quantui.hardware.gpu import Gpu, probe_gpus
from quantui.hardware.memory import Memory, probe_memory


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    memory: Memory
    gpus: list[Gpu]
    """Only those that torch can use."""
    gpu_note: str
    """Why `gpus` is empty, or ""."""


def probe_machine() -> Machine:
    return Machine(probe_cpu(), probe_memory(), *probe_gpus())
