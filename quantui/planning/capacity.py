"""What this machine can quantize and run: models of the usual sizes, at each width."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantui.backends.cuda.placement import CPU, place, planned_demand
from quantui.backends.footprint import chat_bytes
from quantui.core.scheme import IntScheme
from quantui.engine.reply import DEFAULT_CONTEXT
from quantui.hardware.gpu import Gpu
from quantui.methods.recipe import Recipe
from quantui.models.families.llama import describe
from quantui.models.spec import ModelSpec
from quantui.planning.breakdown import head_bytes, linears_bytes
from quantui.planning.duration import stage_seconds
from quantui.planning.footprint import job_footprint
from quantui.planning.speed import MachineSpeed

WIDTHS = (16, 8, 4, 3, 2)
_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# Dense models of typical proportions.
_SIZES = {
    "1B": (16, 2048, 8192, 32, 8),
    "3B": (28, 3072, 8192, 24, 8),
    "8B": (32, 4096, 14_336, 32, 8),
    "14B": (40, 5120, 17_408, 40, 8),
    "32B": (64, 5120, 25_600, 40, 8),
    "70B": (80, 8192, 28_672, 64, 8),
}
_COMMON = {"model_type": "llama", "vocab_size": 128_000, "max_position_embeddings": 32_768}


@dataclass(frozen=True)
class Running:
    memory_bytes: int
    """With a full context of the default length."""
    device: str | None
    """`cpu` or `gpu`; None if it fits neither."""
    tokens_per_second: float | None
    """Only on the CPU."""


@dataclass(frozen=True)
class Capacity:
    size: str
    quantize_bytes: int
    """The least RAM that the default recipe needs, with its calibration data on disk."""
    quantize_seconds: float | None
    """None if that is more than there is."""
    running: dict[int, Running]


def capacities(ram: int, gpus: Sequence[Gpu], speed: MachineSpeed) -> list[Capacity]:
    rows = []
    for size, numbers in _SIZES.items():
        spec = describe(_COMMON | dict(zip(_KEYS, numbers, strict=True)))
        footprint = job_footprint(spec, Recipe(), report=True)
        least = footprint.base + footprint.working
        seconds = sum(stage_seconds(spec, Recipe(), speed.threads, allocates=False, report=True).values())
        running = {bits: _running(spec, bits, ram, gpus, speed) for bits in WIDTHS}
        rows.append(Capacity(size, least, seconds if least <= ram else None, running))
    return rows


def _running(spec: ModelSpec, bits: int, ram: int, gpus: Sequence[Gpu], speed: MachineSpeed) -> Running:
    scheme = IntScheme(bits, 128) if bits < 16 else None
    if gpus:
        shares = place(planned_demand(spec, scheme, DEFAULT_CONTEXT), gpus)
        if shares[0].device != CPU:
            return Running(sum(share.vram_bytes for share in shares), "gpu", None)
    unplaced = Running(chat_bytes(spec, scheme, DEFAULT_CONTEXT, "auto"), None, None)
    if unplaced.memory_bytes > ram:
        return unplaced
    read = linears_bytes(spec, scheme) + head_bytes(spec, scheme)
    return replace(unplaced, device=CPU, tokens_per_second=speed.tokens_per_second(read))
