"""Scores any readable checkpoint against its source."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from quantui.activations import Store
from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.source import fetch, fetch_side_files, inspect_source
from quantui.errors import QuantUIError
from quantui.families.architecture import architecture_of
from quantui.families.streamed import StreamedModel
from quantui.families.validation import check_tensors
from quantui.hardware.cpu import choose_threads
from quantui.hardware.memory import available_memory
from quantui.paths import home
from quantui.planning.resources import torch_device
from quantui.progress import OnProgress
from quantui.quality.record import Report, read_record
from quantui.quality.score import score, scoring_text
from quantui.recipe import MAX_LENGTH, MAX_SAMPLES, require_range
from quantui.runtime.backends import choose_backend
from quantui.runtime.model import load
from quantui.tracker import DOWNLOADING, SCORING, Tracker


def evaluate(
    model: str | Path,
    source: str | Path | None,
    *,
    text: str | Path | None,
    windows: int,
    length: int,
    backend: str | None,
    threads: int | None,
    on_progress: OnProgress | None,
    trust_remote_code: bool = False,
    source_revision: str | None = None,
) -> Report:
    require_range("number of windows", windows, 1, MAX_SAMPLES)
    require_range("window length", length, 2, MAX_LENGTH)
    if backend is not None:
        choose_backend(backend)
    device = torch_device("cpu", choose_threads(threads))
    scored = inspect_source(model, trust_remote_code=trust_remote_code)
    named = _recorded_source(scored.folder) if source is None else (source, source_revision)
    original = inspect_source(*named, trust_remote_code=trust_remote_code)
    for each in (scored, original):
        check_tensors(each, architecture_of(each))
    if architecture_of(scored).vocab != architecture_of(original).vocab:
        raise QuantUIError(
            f"{scored.name} and {original.name} have different vocabularies. Name the model's own source."
        )
    length = min(length, architecture_of(original).max_positions)
    fetch_side_files(original)
    passage = scoring_text(Checkpoint(original).tokenizer(), text, windows, length)
    length = passage.windows.shape[1]

    tracker = Tracker({SCORING: 1.0}, on_progress)
    for each in (scored, original):
        fetch(each, tracker.steps(DOWNLOADING, "bytes"))
    quantized: StreamedModel | Callable[[list[int]], Tensor]
    if backend is None:
        quantized = StreamedModel(Checkpoint(scored), length, device)
    else:
        quantized = load(
            model, backend=backend, context=length, threads=threads, trust_remote_code=trust_remote_code
        ).logits
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home()) as scratch:
        store = Store(Path(scratch), available_memory() // 4, device)
        streamed = StreamedModel(Checkpoint(original), length, device)
        return score(streamed, quantized, passage, store, tracker)


def _recorded_source(folder: Path) -> tuple[str, str | None]:
    try:
        record = read_record(folder)
    except QuantUIError as error:
        raise QuantUIError(f"{error} Name its original with --source.") from error
    return record.source, record.revision
