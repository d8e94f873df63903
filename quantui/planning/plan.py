"""Whether a job fits this machine, from the config and tensor headers alone."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from quantui.calibration.sources import check_sources
from quantui.checkpoint.destination import SHARD_BYTES, check_destination
from quantui.checkpoint.source import Source, inspect_source
from quantui.errors import QuantUIError
from quantui.families.architecture import Architecture, describe
from quantui.families.validation import check_tensors
from quantui.hardware.cpu import choose_threads
from quantui.hardware.memory import available_memory, free_disk
from quantui.paths import home, typed_path
from quantui.planning.duration import stage_seconds
from quantui.planning.footprint import job_footprint
from quantui.planning.output import Output, linear_bytes, plan_output
from quantui.planning.resources import choose_device, device_name
from quantui.recipe import Recipe, require_range
from quantui.runtime.footprint import chat_bytes
from quantui.runtime.reply import DEFAULT_CONTEXT, MAX_CONTEXT
from quantui.scheme import Scheme
from quantui.units import format_duration, format_size, parse_size

_SHARE_OF_FREE_MEMORY = 0.85
_SHORTEST_CONTEXT = 256
# Beside a CPU's arithmetic, keeping the rest on disk costs little.
_USUAL_ACTIVATION_BYTES = 256_000_000


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    parameters: int
    blocks: int
    scheme: Scheme
    """With a size target, the single width that comes nearest to it."""
    device: str
    context: int
    source_bytes: int
    download_bytes: int
    output_bytes: int
    quantize_peak_bytes: int
    quantize_vram_bytes: int
    chat_peak_bytes: int
    chat_vram_bytes: int
    available_ram_bytes: int
    available_vram_bytes: int
    available_disk_bytes: int
    seconds: float
    can_quantize: bool
    fits: bool
    """Whether this machine can both quantize the model and chat with the result."""
    problems: list[str]
    notes: list[str]

    @property
    def verdict(self) -> str:
        if not self.can_quantize:
            return "It does not fit on this machine as set."
        job = f"about {format_duration(self.seconds)} to make a {format_size(self.output_bytes)} model"
        return f"It fits: {job}." if self.fits else f"It can be quantized here ({job}), but not run here as set."


@dataclass(frozen=True)
class Preparation:
    """A plan, with what the job needs in order to follow it."""

    plan: Plan
    source: Source
    architecture: Architecture
    activation_budget: int
    linear_budget: int | None
    stage_seconds: dict[str, float]
    obstacles: list[str]


def plan(
    model: str | Path,
    recipe: Recipe,
    *,
    context: int = DEFAULT_CONTEXT,
    device: str = "auto",
    max_memory: str | int | None = None,
    threads: int | None = None,
    revision: str | None = None,
    output: str | Path | None = None,
    report: bool = True,
) -> Plan:
    return prepare(model, recipe, context, device, max_memory, threads, revision, output, report).plan


def prepare(
    model: str | Path,
    recipe: Recipe,
    context: int,
    device: str,
    max_memory: str | int | None,
    threads: int | None,
    revision: str | None,
    output: str | Path | None,
    report: bool,
) -> Preparation:
    require_range("context length", context, 1, MAX_CONTEXT)
    threads = choose_threads(threads)
    limit = None if max_memory is None else parse_size(max_memory)
    destination = home() if output is None else typed_path(output).resolve()
    if output is not None:
        check_destination(destination)
    check_sources(recipe.calibration)

    source = inspect_source(model, revision)
    architecture = describe(source.config)
    if source.quantized:
        raise QuantUIError(f"{source.name} is already quantized. Start from its float original.")
    check_tensors(source, architecture)
    planned = plan_output(source, architecture, recipe)
    scheme, size = planned.scheme, planned.size
    if recipe.calibrates and recipe.length > architecture.max_positions:
        raise QuantUIError(
            f"{source.name} reads at most {architecture.max_positions:,} tokens at once, not {recipe.length:,}. "
            "Lower the sample length."
        )

    footprint = job_footprint(architecture, recipe, report)
    gpu = choose_device(device, footprint.working)
    ram, disk = available_memory(), free_disk(destination)
    least = footprint.base + footprint.working
    allowed = min(limit or math.inf, ram * _SHARE_OF_FREE_MEMORY)
    held = int(min(footprint.activations, max(0, allowed - least)))
    if limit is None and not gpu:
        held = min(held, _USUAL_ACTIVATION_BYTES)
    download = sum(source.missing_shards().values())
    context = min(context, architecture.max_positions)
    chat = _chat_bytes(architecture, planned, context)
    seconds = stage_seconds(architecture, recipe, threads, planned.linear_budget is not None, report)

    obstacles, notes = [], []
    lighter = "" if recipe.method == "rtn" else ", or use plain rounding, which needs less"
    if limit is not None and least > limit:
        obstacles.append(
            f"Quantizing needs at least {format_size(least)} of memory, over the limit of {format_size(limit)}. "
            f"Raise the limit{lighter}."
        )
    elif least > ram:
        obstacles.append(
            f"Quantizing needs at least {format_size(least)} of memory, and {format_size(ram)} is free. "
            f"Close other programs, choose a smaller model{lighter}."
        )
    if gpu and footprint.working > gpu.free_bytes:
        obstacles.append(
            f"Quantizing needs {format_size(footprint.working)} on the GPU, and {format_size(gpu.free_bytes)} is free. "
            "Choose the cpu device."
        )
    spilled = footprint.activations - held
    # While shards are joined, one of them is on disk twice.
    obstacles += _disk_problems(
        source, download, destination, size + max(spilled + footprint.scratch, min(size, SHARD_BYTES))
    )
    if spilled:
        notes.append(f"{format_size(spilled)} of calibration activations will be kept on disk to save memory.")
    if recipe.target_size is not None and planned.linear_budget is None:
        notes.append("The target has room for 8 bits everywhere, which is the most, so the result will be smaller.")
    if gpu:
        notes.append("The time is the CPU's. Quantizing on a GPU should be faster, but has not been run on one.")
    problems = obstacles + _chat_problems(architecture, planned, context, ram)

    result = Plan(
        model=source.name,
        parameters=sum(math.prod(tensor.shape) for tensor in source.tensors.values()),
        blocks=architecture.blocks,
        scheme=scheme,
        device=device_name(gpu),
        context=context,
        source_bytes=source.weight_bytes,
        download_bytes=download,
        output_bytes=size,
        quantize_peak_bytes=least + held,
        quantize_vram_bytes=footprint.working if gpu else 0,
        chat_peak_bytes=chat,
        chat_vram_bytes=0,
        available_ram_bytes=ram,
        available_vram_bytes=gpu.free_bytes if gpu else 0,
        available_disk_bytes=disk,
        seconds=sum(seconds.values()),
        can_quantize=not obstacles,
        fits=not problems,
        problems=problems,
        notes=notes,
    )
    return Preparation(result, source, architecture, held, planned.linear_budget, seconds, obstacles)


def _disk_problems(source: Source, download: int, destination: Path, written: int) -> list[str]:
    def volume(path: Path) -> int:
        return next(folder for folder in (path, *path.parents) if folder.exists()).stat().st_dev

    shared = volume(source.folder) == volume(destination)
    needs = [(destination, written + download * shared, "Free some space, or write the result to another disk.")]
    if not shared:
        needs.append((source.folder, download, "Free some space, or set HF_HOME to a folder on another disk."))
    return [
        f"The job needs {format_size(needed)} of disk at {path}, and {format_size(free_disk(path))} is free. {remedy}"
        for path, needed, remedy in needs
        if needed > free_disk(path)
    ]


def _chat_bytes(architecture: Architecture, output: Output, context: int) -> int:
    held = chat_bytes(architecture, output.scheme, context, "auto")
    if output.linear_budget is None:
        return held
    uniform = sum(linear_bytes(shape, output.scheme) for shape in architecture.linear_shapes().values())
    return held - uniform + output.linear_budget


def _chat_problems(architecture: Architecture, output: Output, context: int, ram: int) -> list[str]:
    needed = _chat_bytes(architecture, output, context)
    if needed <= ram:
        return []
    shorter = (context >> halvings for halvings in range(1, (context // _SHORTEST_CONTEXT).bit_length()))
    if length := next((length for length in shorter if _chat_bytes(architecture, output, length) <= ram), None):
        remedy = f"A context of {length:,} tokens fits."
    elif chat_bytes(architecture, replace(output.scheme, bits=4), context, "auto") <= ram:
        remedy = "It fits at 4 bits."
    else:
        remedy = "Choose a smaller model, or run the result on a machine with more memory."
    return [
        f"Chatting with a context of {context:,} tokens needs {format_size(needed)} of memory, "
        f"and {format_size(ram)} is free. {remedy}"
    ]
