"""Whether a job fits this machine, from the config and tensor headers alone."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantui.backends.cuda.placement import Share
from quantui.backends.cuda.support import NOT_RUN_ON_HARDWARE
from quantui.backends.library import fastest_native, why_no_encoder
from quantui.calibration.checks import check_texts
from quantui.core.errors import QuantUIError, require_range
from quantui.core.front_end import remedy
from quantui.core.ggml_types import ggml_scheme
from quantui.core.paths import home, typed_path
from quantui.core.scheme import Scheme
from quantui.core.tracker import QUANTIZING, SCORING, SHARED_STAGES, stage_key
from quantui.core.units import format_duration, format_size, parse_size
from quantui.engine.reply import DEFAULT_CONTEXT, MAX_CONTEXT, check_kv_bits
from quantui.formats.destination import (
    COMMIT_FILE,
    PARTIAL,
    SHARD_BYTES,
    WRITTEN_FILE,
    check_destination,
    held_bytes,
    start_over,
)
from quantui.formats.gguf.mixes import WIDEST
from quantui.formats.registry import FORMATS
from quantui.hardware.cpu import team_threads
from quantui.hardware.memory import Budget, available_memory, free_disk
from quantui.methods.recipe import Recipe
from quantui.models.export import describe_model
from quantui.models.registry import model_spec
from quantui.models.spec import ModelSpec
from quantui.models.validation import check_tensors
from quantui.planning.chat import plan_chat
from quantui.planning.duration import stage_seconds, table_seconds
from quantui.planning.footprint import REPORT_LENGTH, base_bytes, job_footprint, windows_per_batch
from quantui.planning.gguf_fit import GgufFit
from quantui.planning.job_spec import JobSpec
from quantui.planning.output import Output, output_notes, parameter_count, plan_output
from quantui.planning.resources import choose_device, device_name
from quantui.planning.sizes import mixes_gguf_types, size_name, size_of
from quantui.planning.tensor_parallel import pad_to_split, parallel_sizes, require_split
from quantui.planning.writing import Writing, plan_writing
from quantui.sources.source import Source, inspect_source

SEARCH_KEY = "search"
"""A search's journal has all under this key."""
_SHARE_OF_FREE_MEMORY = 0.85
_SHARE_OF_LIMIT = 0.95  # The estimate may be this far under the real peak.
# Beside a CPU's arithmetic, keeping the rest on disk costs little.
_USUAL_ACTIVATION_BYTES = 256_000_000
_SHARE_OF_FIRST_SCORE = 0.6  # A further size needs only the original's head, and none of its blocks.


@dataclass(frozen=True)
class PlannedSize:
    name: str
    output_bytes: int
    seconds: float
    """Besides the work that all share."""
    chat_peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class PlannedSearch:
    keep_score: float
    sizes: list[PlannedSize]
    """Those that it may try, smallest first."""
    usual_quantizations: int
    """At most, if its first pick is confirmed."""
    search_rows: int
    confirmation_rows: int
    likely_seconds: float
    """If its first pick is confirmed, and replies are little longer than the expected answers."""
    row_seconds: float
    """Of one such reply."""
    disk_bytes: int
    """The most that it holds at once, besides the download."""
    answering_bytes: int
    """The memory in which the original answers the task."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Of several sizes, it adds up the bytes and the time. The figures for chat are the largest's.

    Of a search, each figure is the most that it can come to.
    """

    model: str
    parameters: int
    blocks: int
    weight_type: str
    scheme: Scheme
    """With a size target, the single width that comes nearest to it."""
    tensor_parallel_sizes: list[int]
    """How many GPUs vLLM can split the result among. Empty for GGUF."""
    device: str
    context: int
    kv_bits: int
    source_bytes: int
    download_bytes: int
    output_bytes: int
    quantize_peak_bytes: int
    quantize_vram_bytes: int
    chat_peak_bytes: int
    chat_vram_bytes: int
    """Of all the GPUs together."""
    chat_placement: list[Share]
    available_ram_bytes: int
    available_vram_bytes: int
    """On the GPU that quantizes."""
    available_disk_bytes: int
    seconds: float
    can_quantize: bool
    fits: bool
    """Whether this machine can both quantize the model and chat with the result."""
    problems: list[str]
    notes: list[str]
    size_name: str = ""
    """What a mix of GGUF types is called, such as Q4_K_M, in place of `scheme`."""
    sizes: list[PlannedSize] = field(default_factory=list)
    """If there are several, smallest first."""
    companion_bytes: int = 0
    """Of a vision tower in a file of its own, which comes on top of `output_bytes`."""
    gguf: GgufFit | None = None
    """What llama.cpp has room for here. Only `quantui.plan` works it out, and only for the gguf format."""
    search: PlannedSearch | None = None

    @property
    def verdict(self) -> str:
        if not self.can_quantize:
            return "It does not fit on this machine as set."
        size = format_size(self.output_bytes)
        made = f"{len(self.sizes)} sizes, {size} in all" if self.sizes else f"a {size} model"
        job = f"about {format_duration(self.seconds)} to make {made}"
        if self.search:
            likely, most = format_duration(self.search.likely_seconds), format_duration(self.seconds)
            job = f"about {likely}, and at most {most}, to find a model of up to {size}"
        return f"It fits: {job}." if self.fits else f"It can be quantized here ({job}), but not run here as set."


@dataclass(frozen=True)
class PreparedSize:
    name: str
    """Empty in a job of one size."""
    recipe: Recipe
    output: Output
    stage_seconds: dict[str, float]


@dataclass(frozen=True)
class Preparation:
    """A plan, with what the job needs in order to follow it."""

    plan: Plan
    source: Source
    spec: ModelSpec
    activation_budget: Budget
    sizes: list[PreparedSize]
    """Smallest first, which is the order of the work."""
    obstacles: list[str]
    writing: Writing
    original: Source
    """`source` before any padding."""
    disk_bytes: int
    """The most that the job holds at once, besides the download."""

    @property
    def stage_seconds(self) -> dict[str, float]:
        return _all_stages(self.sizes)


def prepare(
    job: JobSpec, context: int = DEFAULT_CONTEXT, output: str | Path | None = None, kv_bits: int = 16
) -> Preparation:
    source, destination, text_notes = checked_source(job, output, context, kv_bits, job.recipe.calibrates)
    return prepare_on(job, source, destination, context, kv_bits, text_notes)


def checked_source(
    job: JobSpec, output: str | Path | None, context: int, kv_bits: int, calibrates: bool
) -> tuple[Source, Path, list[str]]:
    """The job's model, its folder, and notes on its texts. What needs no model is refused before the Hub is asked."""
    require_range("context length", context, 1, MAX_CONTEXT)
    check_kv_bits(kv_bits)
    team_threads(job.threads)
    if job.max_memory is not None:
        parse_size(job.max_memory)
    destination = home() if output is None else typed_path(output).resolve()
    if output is not None:
        check_destination(destination)
        _require_same_kind(job, destination)
    tokens = job.recipe.samples * job.recipe.length if calibrates else 0
    text_notes = check_texts(job.recipe.calibration, tokens, job.report_text if job.report else None)
    source = inspect_source(job.model, job.revision, trust_remote_code=job.trust_remote_code, base=job.base)
    check_tensors(source, model_spec(source))
    return source, destination, text_notes


def _require_same_kind(job: JobSpec, output: Path) -> None:
    if (searching := _holds_search(output)) is not None and searching != bool(job.task):
        begun = "a search of sizes. Give the same --task" if searching else "a job with no task. Leave --task out"
        raise QuantUIError(
            f"{output} holds {begun} to resume it, or choose another folder. {start_over(output / PARTIAL)}"
        )


def prepare_on(
    job: JobSpec, original: Source, destination: Path, context: int, kv_bits: int, text_notes: Sequence[str] = ()
) -> Preparation:
    """With what `checked_source` gives."""
    report, threads = job.report, team_threads(job.threads)
    limit = None if job.max_memory is None else parse_size(job.max_memory)
    source, recipe, padding_notes = pad_to_split(original, model_spec(original), job.recipe)
    spec = model_spec(source)
    ram, disk = available_memory(), free_disk(destination)
    allowed = min((limit or math.inf) * _SHARE_OF_LIMIT, ram * _SHARE_OF_FREE_MEMORY)
    idle = base_bytes(spec, recipe, report) + source.reading_bytes()
    writing = plan_writing(source, spec, recipe, allowed - idle)
    # An earlier attempt's text is used, even if none could be written now.
    more_windows = recipe.written_windows if (destination / PARTIAL / WRITTEN_FILE).exists() else writing.windows
    sizes = _prepare_sizes(job, source, spec, recipe.group_size, threads, more_windows)
    recipe = replace(recipe, samples=recipe.samples + more_windows)
    planned, several = sizes[-1].output, len(sizes) > 1
    scheme, size = planned.scheme, sum(each.output.size for each in sizes)
    gpu_counts = parallel_sizes(spec, recipe, scheme.group_size)
    require_split(source, gpu_counts, recipe.tensor_parallel)
    if recipe.calibrates and recipe.length > spec.max_positions:
        raise QuantUIError(
            f"{source.name} reads at most {spec.max_positions:,} tokens at once, not {recipe.length:,}. "
            "Lower the sample length."
        )

    vram = job_footprint(spec, recipe, report, on_gpu=True).working
    gpu = choose_device(job.device, vram)
    footprint = job_footprint(spec, recipe, report, on_gpu=gpu is not None)
    resident = int(min(footprint.activations, max(0, gpu.free_bytes * _SHARE_OF_FREE_MEMORY - vram))) if gpu else 0
    on_cpu = 0 if gpu else footprint.working
    if gpu and job.ray and recipe.mixes_types:  # On a cluster, this machine tries the widths on its CPU.
        on_cpu = job_footprint(spec, recipe, report).working
    least = footprint.base + source.reading_bytes() + max(on_cpu, *(_table_bytes(each.output) for each in sizes))
    room = int(max(0, allowed - least))
    held = min(footprint.activations - resident, room)
    if limit is None and not gpu:
        held = min(held, _USUAL_ACTIVATION_BYTES)
    download = sum(source.missing_shards().values())
    context = min(context, spec.max_positions)
    chat = plan_chat(spec, planned, context, ram, kv_bits)

    obstacles, notes = [], [*text_notes, *writing.notes]
    lighter = ", or use plain rounding, which needs less" if recipe.has_effort else ""
    if limit is not None and least > limit * _SHARE_OF_LIMIT:
        obstacles.append(
            f"Quantizing needs at least {format_size(math.ceil(least / _SHARE_OF_LIMIT))} of memory, "
            f"over the limit of {format_size(limit)}. "
            f"{remedy(command='Raise the limit', page='Raise the Memory limit under Expert settings')}{lighter}."
        )
    elif least > ram:
        obstacles.append(
            f"Quantizing needs at least {format_size(least)} of memory, and {format_size(ram)} is free. "
            f"Close other programs, choose a smaller model{lighter}."
        )
    if gpu and vram > gpu.free_bytes:
        obstacles.append(
            f"Quantizing needs {format_size(vram)} on the GPU, and {format_size(gpu.free_bytes)} is free. "
            "Choose the cpu device."
        )
    if any(each.output.needs_encoder for each in sizes) and not fastest_native():
        obstacles.append(why_no_encoder())
    spilled = footprint.activations - resident - held
    # While shards are joined, one of them is on disk twice.
    joining, working = min(planned.size, SHARD_BYTES), spilled + footprint.scratch
    companions = FORMATS[recipe.format].companion_bytes(describe_model(source, spec))
    written = (
        size + companions + (max(working + joining, _trail_bytes(spec) * report) if several else max(working, joining))
    )
    obstacles += disk_problems(source, download, destination, max(0, written - held_bytes(destination)))
    if spilled:
        notes.append(f"{format_size(spilled)} of calibration activations will be kept on disk to save memory.")
    for each in sizes:
        if each.recipe.mixes_types and each.recipe.gguf_type != WIDEST and each.output.linear_budget is None:
            target = each.recipe.gguf_type or f"The target {each.name}".rstrip()
            notes.append(f"{target} has room for 8 bits everywhere, which is the most, so the result will be smaller.")
    if gpu:
        notes.append("The time is what the CPU would take.")
    chat_vram = sum(share.vram_bytes for share in chat.placement)
    notes += chat.notes + [NOT_RUN_ON_HARDWARE] * bool(gpu or chat_vram)
    notes += _source_notes(source) + padding_notes + output_notes(source, recipe, planned)
    problems = obstacles + [f"{sizes[-1].name}: {problem}" if several else problem for problem in chat.problems]

    def shown(each: PreparedSize) -> PlannedSize:
        own = sum(seconds for stage, seconds in each.stage_seconds.items() if stage not in SHARED_STAGES)
        return PlannedSize(
            each.name, each.output.size, own, plan_chat(spec, each.output, context, ram, kv_bits).ram_bytes
        )

    result = Plan(
        model=source.name,
        parameters=parameter_count(source, spec),
        blocks=spec.blocks,
        weight_type=scheme.weight_type,
        scheme=scheme,
        tensor_parallel_sizes=gpu_counts,
        device=device_name(gpu),
        context=context,
        kv_bits=kv_bits,
        source_bytes=source.weight_bytes,
        download_bytes=download,
        output_bytes=size,
        quantize_peak_bytes=max(least + held, idle + writing.ram_bytes),
        quantize_vram_bytes=vram + resident if gpu else 0,
        chat_peak_bytes=chat.ram_bytes,
        chat_vram_bytes=chat_vram,
        chat_placement=chat.placement,
        available_ram_bytes=ram,
        available_vram_bytes=gpu.free_bytes if gpu else 0,
        available_disk_bytes=disk,
        seconds=sum(_all_stages(sizes).values()),
        can_quantize=not obstacles,
        fits=not problems,
        problems=problems,
        notes=notes,
        size_name=size_name(size_of(recipe)) if mixes_gguf_types(recipe) and not several else "",
        sizes=list(map(shown, sizes)) if several else [],
        companion_bytes=companions,
    )
    # Should the GPU run out after all, what it held may go to RAM.
    budget = Budget(min(held + resident, room), resident)
    return Preparation(result, source, spec, budget, sizes, obstacles, writing, original, written)


def _prepare_sizes(
    job: JobSpec, source: Source, spec: ModelSpec, group_size: int | None, threads: int, written: int
) -> list[PreparedSize]:
    """`group_size` is the one that the source was padded for, and `written` the windows that it will write."""
    sizes, several = [], len(job.recipes) > 1
    for recipe in job.recipes:
        padded = replace(recipe, group_size=group_size)
        output = plan_output(source, spec, padded)
        seconds = stage_seconds(spec, padded, threads, output.linear_budget is not None, job.report, written)
        seconds[QUANTIZING] += table_seconds(padded, threads, [output.table_shapes[name] for name in output.tables])
        sizes.append(PreparedSize(size_name(size_of(recipe)) if several else "", recipe, output, seconds))
    # One that has room for the widest type measures nothing, so it must not be the one that the others rely on.
    sizes.sort(key=lambda each: (each.output.size, each.output.linear_budget is None, each.name))
    for later in sizes[1:] if job.report else ():
        later.stage_seconds[SCORING] *= _SHARE_OF_FIRST_SCORE
    return sizes


def _all_stages(sizes: list[PreparedSize]) -> dict[str, float]:
    """A stage that the sizes share is in it once."""
    return {stage_key(stage, each.name): seconds for each in sizes for stage, seconds in each.stage_seconds.items()}


def _holds_search(output: Path) -> bool | None:
    """Whether the unfinished work here is a search's. None if there is none that can be read."""
    try:
        return SEARCH_KEY in json.loads((output / PARTIAL / COMMIT_FILE).read_bytes())
    except (OSError, ValueError, TypeError):
        return None


def _trail_bytes(spec: ModelSpec) -> int:
    """The original's first batch after each block, in float32, which is kept to score one size after another."""
    return 4 * (spec.blocks + 1) * windows_per_batch(REPORT_LENGTH) * REPORT_LENGTH * spec.hidden


def _source_notes(source: Source) -> list[str]:
    base, *adapters = source.stored()
    merged = (f"The adapter {each.name} is merged into {base.name}, in floats, before rounding." for each in adapters)
    return [*source.notes, *merged]


def disk_problems(source: Source, download: int, destination: Path, written: int) -> list[str]:
    def volume(path: Path) -> int:
        return next(folder for folder in (path, *path.parents) if folder.exists()).stat().st_dev

    cache = next((file.path.parent for file in source.missing_shards()), destination)
    shared = volume(cache) == volume(destination)
    needs = [(destination, written + download * shared, "write the result to another disk")]
    if not shared:
        needs.append((cache, download, "set HF_HOME to a folder on another disk"))
    return [
        f"The job needs {format_size(needed)} of disk at {path}, and {format_size(free_disk(path))} is free. "
        f"Free some space, or {remedy(command=elsewhere, page='choose a smaller model')}."
        for path, needed, elsewhere in needs
        if needed > free_disk(path)
    ]


def _table_bytes(output: Output) -> int:
    """The largest table is held twice as its rounded rows are joined. Gemma 4's can outweigh many blocks."""
    schemes = dict.fromkeys(output.allocation.tables, ggml_scheme(WIDEST)) if output.allocation else {}
    return 2 * max(
        (own.nbytes(output.table_shapes[name]) for name, own in {**schemes, **output.tables}.items()), default=0
    )
