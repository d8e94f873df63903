"""One quantization job, from a model's name to a finished folder."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantui.activations import Store
from quantui.calibration.windows import calibration_windows
from quantui.checkpoint import compressed_tensors
from quantui.checkpoint.dtypes import stored_dtype
from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.side_files import copy_side_files
from quantui.checkpoint.source import fetch, fetch_side_files
from quantui.checkpoint.writer import CheckpointWriter, write_json
from quantui.errors import QuantUIError
from quantui.families.layout import BRANCHES
from quantui.families.streamed import StreamedModel
from quantui.paths import typed_path
from quantui.pipeline.branches import BranchQuantizer
from quantui.pipeline.workspace import open_workspace
from quantui.planning.footprint import REPORT_LENGTH, REPORT_WINDOWS, windows_per_batch
from quantui.planning.plan import prepare
from quantui.planning.resources import choose_threads, torch_device
from quantui.progress import OnProgress, OnStep
from quantui.quality.card import write_card
from quantui.quality.record import Record, Report, write_record
from quantui.quality.score import score, scoring_text
from quantui.recipe import Recipe
from quantui.runtime.reply import DEFAULT_CONTEXT
from quantui.tracker import DOWNLOADING, PREPARING, QUANTIZING, SAVING, SCORING, Tracker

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


@torch.no_grad()
def run_job(
    model: str | Path,
    output: str | Path,
    recipe: Recipe,
    *,
    device: str = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    revision: str | None = None,
    report: bool = True,
    report_text: str | Path | None = None,
    on_progress: OnProgress | None = None,
) -> Result:
    started = time.monotonic()
    prepared = prepare(model, recipe, DEFAULT_CONTEXT, device, max_memory, threads, revision, output, report)
    if prepared.obstacles:
        raise QuantUIError(" ".join(prepared.obstacles))
    source, architecture, plan = prepared.source, prepared.architecture, prepared.plan
    output = typed_path(output).resolve()
    tracker = Tracker(prepared.stage_seconds, on_progress)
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
        if recipe.method != "rtn":
            windows = calibration_windows(tokenizer, recipe.calibration, recipe.samples, recipe.length, recipe.seed)
            tokens = windows.tokens
            for message in windows.warnings:
                warn(message)
            logger.info("Calibrating on %s tokens", f"{tokens.numel():,}")
        length = min(REPORT_LENGTH, architecture.max_positions)
        passage = scoring_text(tokenizer, report_text, REPORT_WINDOWS, length) if report else None
        streamed = StreamedModel(checkpoint, tokens.shape[1], compute)
        fetch(source, tracker.steps(DOWNLOADING, "bytes"))

        schemes = dict.fromkeys(architecture.linear_shapes(), plan.scheme)
        store = Store(workspace.scratch, prepared.activation_budget, compute)
        batches = tokens.split(windows_per_batch(architecture, tokens.shape[1])) if len(tokens) else ()
        writer = CheckpointWriter(workspace.result)
        quantizer = BranchQuantizer(streamed, recipe, schemes, batches, store, warn)
        _write_tensors(streamed, quantizer, writer, tracker.steps(QUANTIZING, "blocks"))
        del quantizer

        tracker.steps(SAVING, "steps")(0, 1)
        writer.finish()
        copy_side_files(source.folder, workspace.result)
        config = {**source.config, "quantization_config": compressed_tensors.to_config(schemes)}
        write_json(workspace.result / "config.json", config)
        written = Checkpoint.open(workspace.result)

        scores = None
        if passage:
            pair = (StreamedModel(each, passage.windows.shape[1], compute) for each in (checkpoint, written))
            store = Store(workspace.scratch, prepared.activation_budget, compute)
            scores = score(*pair, passage, store, tracker.steps(SCORING, "steps"))
            logger.info("KL %.4f, top-1 agreement %.1f%%", scores.kl, 100 * scores.top1)
        record = Record(
            source=source.name,
            revision=source.revision,
            recipe=recipe,
            scheme=plan.scheme,
            calibration_tokens=tokens.numel(),
            seconds=round(time.monotonic() - started, 1),
            size_bytes=sum(shard.stat().st_size for shard in workspace.result.glob("*.safetensors")),
            source_bytes=source.weight_bytes,
            created=time.time(),
            warnings=warnings,
            report=scores,
        )
        write_record(workspace.result, record)
        write_card(workspace.result, record)
        workspace.publish()
    return Result(output, tokens.numel(), record.seconds, record.size_bytes, record.source_bytes, warnings, scores)


def _write_tensors(model: StreamedModel, quantizer: BranchQuantizer, writer: CheckpointWriter, on_step: OnStep) -> None:
    stored, blocks = model.checkpoint.tensors, model.architecture.blocks
    on_step(0, blocks)
    remaining = dict.fromkeys(stored)
    for index in range(blocks):
        for layout in BRANCHES:
            branch, quantized = quantizer.quantize(index, layout)
            tensors: dict[str, Tensor] = {}
            for name, tensor in branch.parameters().items():
                module, dtype = name.removesuffix(".weight"), stored_dtype(stored[name])
                if module in quantized:
                    scale_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
                    tensors |= compressed_tensors.to_tensors(module, quantized[module], scale_dtype)
                else:
                    tensors[name] = tensor.to(dtype)
                del remaining[name]
            writer.add(tensors)
            del branch, quantized, tensors, tensor
        logger.info("Block %d of %d is done", index + 1, blocks)
        on_step(index + 1, blocks)
    for name in remaining:
        writer.add({name: model.checkpoint.tensor(name)})
