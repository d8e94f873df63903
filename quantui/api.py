"""The public functions. Each imports its machinery when called, so that `import quantui` is instant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from quantui.core.errors import QuantUIError
from quantui.core.progress import OnProgress, Progress
from quantui.core.units import parse_size
from quantui.distributed.options import ClusterOptions, check_ray
from quantui.engine.reply import DEFAULT_CONTEXT
from quantui.formats.registry import DEFAULT_FORMAT
from quantui.methods.recipe import Recipe

if TYPE_CHECKING:
    from quantui.backends.registry import BackendStatus
    from quantui.engine.model import Model
    from quantui.hardware.cpu import Cpu
    from quantui.hardware.gpu import Gpu
    from quantui.hardware.memory import Memory
    from quantui.pipeline.conversion import Conversion
    from quantui.pipeline.job import Result
    from quantui.planning.plan import Plan
    from quantui.results.record import Report


class RecipeOptions(TypedDict, total=False):
    """The options of `plan` and `quantize` that decide the result. `Recipe` has their defaults."""

    method: str
    effort: str
    bits: int
    target_size: str | int | None
    group_size: int | None
    asymmetric: bool
    keep_basis: bool
    samples: int
    length: int
    seed: int
    format: str
    tensor_parallel: int
    weight_type: str


@dataclass(frozen=True)
class Probe:
    cpu: Cpu
    memory: Memory
    gpus: list[Gpu]
    gpu_note: str
    backends: list[BackendStatus]


def probe() -> Probe:
    """What this machine has, and which backends run on it."""
    from quantui.backends.registry import list_backends
    from quantui.hardware.machine import probe_machine

    machine = probe_machine()
    return Probe(machine.cpu, machine.memory, machine.gpus, machine.gpu_note, list_backends())


def plan(
    model: str | Path,
    output: str | Path | None = None,
    *,
    context: int = DEFAULT_CONTEXT,
    calibration: str | Path | Sequence[str | Path] = (),
    device: str = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    report: bool = True,
    report_text: str | Path | None = None,
    **options: Unpack[RecipeOptions],
) -> Plan:
    """What quantizing `model` and chatting with the result would take. Downloads no weights."""
    from quantui.planning.plan import plan

    return plan(
        model,
        recipe_from(calibration, options),
        context=context,
        device=device,
        max_memory=max_memory,
        threads=threads,
        revision=revision,
        output=output,
        report=report,
        report_text=report_text,
        trust_remote_code=trust_remote_code,
    )


def quantize(
    model: str | Path,
    output: str | Path,
    *,
    calibration: str | Path | Sequence[str | Path] = (),
    device: str = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    ray: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    report: bool = True,
    report_text: str | Path | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[RecipeOptions],
) -> Result:
    """Quantize a Hub model or a folder into the new or empty folder `output`, or resume the job that is there."""
    return quantize_with_recipe(
        model,
        output,
        recipe_from(calibration, options),
        device=device,
        threads=threads,
        max_memory=max_memory,
        ray=ray,
        revision=revision,
        trust_remote_code=trust_remote_code,
        report=report,
        report_text=report_text,
        on_progress=on_progress,
    )


def quantize_with_recipe(
    model: str | Path, output: str | Path, recipe: Recipe, *, ray: str | None = None, **options: Any
) -> Result:
    """`quantize`, for a caller that holds a `Recipe`."""
    address = None if ray is None else check_ray(ray)
    from quantui.pipeline.job import run_job

    if address:
        from quantui.distributed.executor import open_ray_executor  # Brings in Ray, which is optional.

        resources = {name: options[name] for name in ("device", "threads", "max_memory") if name in options}
        options["cluster"] = partial(open_ray_executor, ClusterOptions(address, **resources))
    return run_job(model, output, recipe, **options)


def convert(
    model: str | Path,
    output: str | Path,
    *,
    format: str = DEFAULT_FORMAT,
    threads: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    on_progress: OnProgress | None = None,
) -> Conversion:
    """Save a model in another format with its quantized layers unchanged, or refuse with the reason."""
    from quantui.pipeline.conversion import convert

    return convert(
        model,
        output,
        format,
        revision=revision,
        threads=threads,
        trust_remote_code=trust_remote_code,
        on_progress=on_progress,
    )


def evaluate(
    model: str | Path,
    source: str | Path | None = None,
    *,
    text: str | Path | None = None,
    windows: int = 16,
    length: int = 512,
    backend: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
    on_progress: OnProgress | None = None,
) -> Report:
    """Score `model` against `source` (by default the one it records): in float32, or as `backend` runs it."""
    from quantui.evaluation.evaluate import evaluate

    return evaluate(
        model,
        source,
        text=text,
        windows=windows,
        length=length,
        backend=backend,
        trust_remote_code=trust_remote_code,
        threads=threads,
        on_progress=on_progress,
    )


def load(
    model: str | Path,
    *,
    backend: str = "auto",
    context: int = DEFAULT_CONTEXT,
    threads: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    on_progress: OnProgress | None = None,
) -> Model:
    """Load a result, or a float original, for chat."""
    from quantui.engine.model import load

    def on_step(done: int, total: int) -> None:
        if on_progress:
            on_progress(Progress("Loading", done, total, "steps", done / max(total, 1), None))

    return load(
        model,
        backend=backend,
        context=context,
        threads=threads,
        revision=revision,
        trust_remote_code=trust_remote_code,
        on_step=on_step,
    )


def recipe_from(calibration: str | Path | Sequence[str | Path], options: RecipeOptions) -> Recipe:
    sources = [calibration] if isinstance(calibration, str | Path) else calibration
    settings: dict[str, Any] = dict(options)
    if (target := options.get("target_size")) is not None:
        if "bits" in options:
            raise QuantUIError("A target size chooses the bits for each layer. Give one or the other.")
        settings["target_size"] = parse_size(target)
    return Recipe(calibration=tuple(map(str, sources)), **settings)
