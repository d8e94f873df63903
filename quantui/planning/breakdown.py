"""A plan's memory, split by what it holds, and the speed that the result should chat at."""

from dataclasses import dataclass

from quantui.backends.cuda.placement import CPU
from quantui.backends.footprint import chat_bytes, expert_bytes, head_scheme
from quantui.core.scheme import Scheme
from quantui.methods.recipe import Recipe
from quantui.models.spec import ModelSpec
from quantui.planning.chat import as_loaded
from quantui.planning.footprint import job_footprint
from quantui.planning.plan import Preparation
from quantui.planning.speed import measure_speed

WEIGHTS, CACHE, WORKING, CALIBRATION = "Weights", "KV cache", "Working memory", "Calibration data"


@dataclass(frozen=True)
class MemoryUse:
    """What one task takes of one pool of memory."""

    pool: str
    parts: dict[str, int]
    available: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Breakdown:
    quantizing: list[MemoryUse]
    chatting: list[MemoryUse]
    tokens_per_second: float | None
    """At the start of a chat, on the native CPU kernels. None where a GPU takes part, or another program runs it."""


def break_down(prepared: Preparation, recipe: Recipe) -> Breakdown:
    """Each pool's parts add up to the plan's own figure for it."""
    plan, spec = prepared.plan, prepared.spec
    footprint = job_footprint(spec, recipe, report=True, on_gpu=bool(plan.quantize_vram_bytes))
    in_ram = footprint.base + (0 if plan.quantize_vram_bytes else footprint.working)
    if plan.search and plan.search.answering_bytes >= plan.quantize_peak_bytes:
        in_ram = plan.quantize_peak_bytes  # The original, as it answers the task.
    quantizing = [
        MemoryUse(pool, {WORKING: min(working, total), CALIBRATION: max(0, total - working)}, available)
        for pool, total, working, available in (
            ("RAM", plan.quantize_peak_bytes, in_ram, plan.available_ram_bytes),
            ("VRAM", plan.quantize_vram_bytes, footprint.working, plan.available_vram_bytes),
        )
        if total
    ]

    gpus = [share for share in plan.chat_placement if share.device != CPU]
    loaded = as_loaded(spec, prepared.sizes[-1].output, bool(gpus))
    linears = loaded.linear_budget or linears_bytes(spec, loaded.scheme) + loaded.kept_surplus(spec)
    empty, full = (chat_bytes(spec, plan.scheme, length, "auto", plan.kv_bits) for length in (0, plan.context))

    def chatting(pool: str, blocks: int, head: int, total: int, available: int) -> MemoryUse:
        weights = min(total, linears * blocks // spec.blocks + head)
        cache = min(total - weights, (full - empty) * blocks // spec.blocks)
        return MemoryUse(pool, {WEIGHTS: weights, CACHE: cache, WORKING: total - weights - cache}, available)

    on_cpu = spec.blocks - sum(share.blocks for share in gpus)
    head = head_bytes(spec, None if gpus else loaded.scheme)
    uses = [chatting("RAM", on_cpu, 0 if gpus else head, plan.chat_peak_bytes, plan.available_ram_bytes)]
    uses += [
        chatting(f"VRAM on {gpu.device}", gpu.blocks, head * (gpu is gpus[-1]), gpu.vram_bytes, gpu.free_vram_bytes)
        for gpu in gpus
    ]
    speed = None if gpus else measure_speed().tokens_per_second(linears * active_share(spec) + head)
    return Breakdown(quantizing, uses, speed)


def linears_bytes(spec: ModelSpec, scheme: Scheme | None) -> int:
    """No scheme means 16-bit floats."""
    shapes = spec.linear_shapes().values()
    return sum(scheme.nbytes(shape) if scheme else 2 * shape[0] * shape[1] for shape in shapes)


def head_bytes(spec: ModelSpec, scheme: Scheme | None) -> int:
    """The output head as chat holds it."""
    shape = (spec.vocab, spec.hidden)
    return head_scheme(scheme.bits).nbytes(shape) if scheme else 2 * shape[0] * shape[1]


def active_share(spec: ModelSpec) -> float:
    """The share of the linears' weights that one token uses."""
    every, chosen = expert_bytes(spec, None)
    return 1 - (every - chosen) / linears_bytes(spec, None)
