"""One quantization job, from a model's name to a finished folder."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from quantui.activations import Store
from quantui.calibration.windows import calibration_windows
from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.side_files import copy_side_files
from quantui.checkpoint.source import fetch, fetch_side_files
from quantui.devices import using_gpu
from quantui.errors import QuantUIError
from quantui.families.streamed import StreamedModel
from quantui.formats import runtimes_for
from quantui.hardware.cpu import choose_threads
from quantui.paths import typed_path
from quantui.pipeline.blocks import quantize_blocks
from quantui.pipeline.conversion import copy_model, only_format_differs
from quantui.pipeline.method import Setting
from quantui.pipeline.saving import open_writer, weight_bytes
from quantui.pipeline.workspace import open_workspace
from quantui.planning.footprint import REPORT_LENGTH, REPORT_WINDOWS
from quantui.planning.plan import prepare
from quantui.planning.resources import torch_device
from quantui.progress import OnProgress
from quantui.quality.card import write_card, write_conversion_card
from quantui.quality.record import Record, Report, write_record
from quantui.quality.score import score, scoring_text
from quantui.recipe import Recipe
from quantui.runtime.reply import DEFAULT_CONTEXT
from quantui.tracker import DOWNLOADING, PREPARING, QUANTIZING, SAVING, Tracker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    output: Path
    calibration_tokens: int
    seconds: float
    size_bytes: int
    source_bytes: int
    warnings: list[str]
    report: Report | None


@using_gpu()
@torch.no_grad()
def run_job(
    model: str | Path,
    output: str | Path,
    recipe: Recipe,
    *,
    device: str = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    ray: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    report: bool = True,
    report_text: str | Path | None = None,
    on_progress: OnProgress | None = None,
) -> Result:
    started = time.monotonic()
    prepared = prepare(
        model, recipe, DEFAULT_CONTEXT, device, max_memory, threads, revision, output, report, trust_remote_code
    )
    if prepared.obstacles:
        raise QuantUIError(" ".join(prepared.obstacles))
    source, architecture, plan = prepared.source, prepared.architecture, prepared.plan
    output = typed_path(output).resolve()
    # The plan's time for preparing is mostly imports, which are over and would make the pace look too quick.
    tracker = Tracker({**prepared.stage_seconds, PREPARING: 0.0}, on_progress)
    compute = torch_device(plan.device, choose_threads(threads))
    logger.info("%s: %s, %s, on %s", source.name, recipe.method, plan.scheme, plan.device)
    warnings: list[str] = []

    def warn(message: str) -> None:
        logger.warning("%s", message)
        warnings.append(message)

    with open_workspace(output) as workspace:
        # Whatever can be wrong with the text or the tokenizer shows before the weights are downloaded.
        tracker.steps(PREPARING, "steps")(0, 1)
        fetch_side_files(source)
        checkpoint = Checkpoint(source)
        tokenizer = checkpoint.tokenizer()
        tokens = torch.empty(0, 1, dtype=torch.int64)
        if recipe.calibrates:
            windows = calibration_windows(tokenizer, recipe.calibration, recipe.samples, recipe.length, recipe.seed)
            tokens = windows.tokens
            for message in windows.warnings:
                warn(message)
            logger.info("Calibrating on %s tokens", f"{tokens.numel():,}")
        length = min(REPORT_LENGTH, architecture.max_positions)
        passage = scoring_text(tokenizer, report_text, REPORT_WINDOWS, length) if report else None
        streamed = StreamedModel(checkpoint, tokens.shape[1], compute)
        writer = open_writer(workspace.result, recipe.format, checkpoint, warn)
        fetch(source, tracker.steps(DOWNLOADING, "bytes"))

        uniform = dict.fromkeys(architecture.linear_shapes(), plan.scheme)
        converts = source.quantized and only_format_differs(checkpoint, recipe, plan.scheme)
        if converts:
            warn(f"{source.name} is already {plan.scheme}, so it is converted exactly, with no calibration or report.")
            copy_model(checkpoint, uniform, writer, tracker.counter(QUANTIZING, "steps", len(uniform) + 1))
            schemes, tokens, passage = uniform, tokens[:0], None
        else:
            if source.quantized:
                warn(
                    f"{source.name} is already quantized, in another way, so it is rounded a second time and any "
                    "report compares with it. Its float original would give a better result."
                )
            setting = Setting(
                streamed, recipe, uniform, Store(workspace.scratch, prepared.activation_budget, compute), warn, ray=ray
            )
            schemes = quantize_blocks(setting, tokens, prepared.linear_budget, writer, tracker)

        tracker.steps(SAVING, "steps")(0, 1)
        writer.finish()
        copy_side_files(source.folder, workspace.result)
        written = Checkpoint.open(workspace.result, trust_remote_code=trust_remote_code)

        scores = None
        if passage:
            before, after = (StreamedModel(each, passage.windows.shape[1], compute) for each in (checkpoint, written))
            store = Store(workspace.scratch, prepared.activation_budget, compute)
            scores = score(before, after, passage, store, tracker)
            logger.info("KL %.4f, top-1 agreement %.1f%%", scores.kl, 100 * scores.top1)
        record = Record(
            source=source.name,
            revision=source.revision,
            recipe=recipe,
            scheme=plan.scheme,
            calibration_tokens=tokens.numel(),
            seconds=round(time.monotonic() - started, 1),
            size_bytes=weight_bytes(workspace.result),
            source_bytes=source.weight_bytes,
            created=time.time(),
            warnings=warnings,
            report=scores,
        )
        write_record(workspace.result, record)
        runtimes = runtimes_for(recipe.format, schemes.values())
        if converts:
            write_conversion_card(workspace.result, source, recipe.format, runtimes)
        else:
            write_card(workspace.result, record, runtimes)
        workspace.publish()
    return Result(output, tokens.numel(), record.seconds, record.size_bytes, record.source_bytes, warnings, scores)
