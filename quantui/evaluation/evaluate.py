"""Scores any readable checkpoint against its source."""

import logging
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantui.backends.registry import choose_backend
from quantui.calibration.activations import Store
from quantui.calibration.seen import Seen
from quantui.calibration.windows import calibration_windows
from quantui.core.errors import QuantUIError, require_range
from quantui.core.paths import home
from quantui.core.progress import OnProgress
from quantui.core.tracker import DOWNLOADING, SCORING, Tracker
from quantui.engine.model import load
from quantui.evaluation.original import Origin, find_original, is_original, naming_remedy, stated_original
from quantui.evaluation.score import Original, ScoringText, score, scoring_text
from quantui.formats.reader import Checkpoint
from quantui.hardware.cpu import team_threads
from quantui.hardware.memory import available_memory
from quantui.methods.recipe import MAX_LENGTH, MAX_SAMPLES
from quantui.models.picture_table import PictureTable
from quantui.models.registry import model_spec
from quantui.models.streamed import StreamedModel
from quantui.models.validation import check_tensors
from quantui.planning.footprint import REPORT_LENGTH, REPORT_WINDOWS
from quantui.planning.resources import torch_device
from quantui.results.private_facts import read_seen_text
from quantui.results.record import RECORD_FILE, Record, Report, Score, read_record
from quantui.sources.digest import weights_digest
from quantui.sources.lineage import fetch_if_there
from quantui.sources.source import Source, fetch, fetch_side_files, inspect_source

logger = logging.getLogger(__name__)

_LEAST_ALIKE = 0.95  # A converter respells some added tokens.


def evaluate(
    model: str | Path,
    source: str | Path | None = None,
    *,
    base: str | Path | None = None,
    text: str | Path | None = None,
    windows: int = 16,
    length: int = 512,
    backend: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
    on_progress: OnProgress | None = None,
) -> Report:
    """Score `model` against `source` (by default the one it records): in float32, or as `backend` runs it."""
    require_range("number of windows", windows, 1, MAX_SAMPLES)
    require_range("window length", length, 2, MAX_LENGTH)
    if backend is not None:
        choose_backend(backend)
    scored, record = inspect_source(model, trust_remote_code=trust_remote_code), None
    fetch_if_there(scored, RECORD_FILE)
    try:
        record = read_record(scored.folder).of_file(scored.gguf)
    except QuantUIError as error:
        if source is None and not scored.gguf:
            raise QuantUIError(f"{error} {naming_remedy()}") from error
        if source is None:
            source = stated_original(scored)
            logger.warning("Scoring against %s, which the file names as its original.", source)
    original = find_original(record, source, trust_remote_code, base)
    comparison = Comparison(scored, original, record, threads, on_progress, partial(logger.warning, "%s"))
    passage = comparison.text(text, windows, length)
    comparison.fetch()
    comparison.is_with_original()
    return comparison.report(passage, backend)


class Comparison:
    """Of a model with the one that is named as its original."""

    def __init__(
        self,
        scored: Source,
        original: Source,
        origin: Origin | None,
        threads: int | None,
        on_progress: OnProgress | None,
        warn: Callable[[str], None],
    ) -> None:
        self._device = torch_device("cpu", team_threads(threads))
        for each in (scored, original):
            check_tensors(each, model_spec(each))
        if model_spec(scored).vocab != model_spec(original).vocab and not _lacks_only_spare_rows(scored, original):
            raise QuantUIError(
                f"{scored.name} and {original.name} have different vocabularies. Name the model's own source."
            )
        self._scored, self._original, self._threads, self._on_progress = scored, original, threads, on_progress
        self._origin, self._warn = origin, warn

    def text(self, path: str | Path | None, windows: int, length: int) -> ScoringText:
        fetch_side_files(self._original)
        length = min(length, model_spec(self._original).max_positions)
        tokenizer = Checkpoint(self._original).tokenizer()
        seen = self._seen(tokenizer, own_text=path is not None)
        passage = scoring_text(tokenizer, path, windows, length, seen, self._original)
        if (last := int(passage.windows.max())) >= model_spec(self._scored).vocab:
            raise QuantUIError(
                f"The text has the token {tokenizer.decode([last])!r:.80}, which {self._scored.name} lacks. "
                "Score it on another text."
            )
        for message in passage.warnings:
            self._warn(message)
        return passage

    def fetch(self) -> None:
        for each in (self._scored, self._original):
            fetch(each, Tracker({SCORING: 1.0}, self._on_progress).steps(DOWNLOADING, "bytes"))

    def is_with_original(self) -> bool:
        """Refuses an original that has changed."""
        return self._origin is None or is_original(
            self._origin, self._original, self._digest, self._scored, lambda: self._job_report, self._warn
        )

    def score(self) -> Score:
        """As a job scores its result."""
        original = self._original
        return Score(original.name, original.revision, original.weight_bytes, self._job_report, self._digest)

    def report(self, passage: ScoringText, backend: str | None = None) -> Report:
        scored, device, length = self._scored, self._device, passage.windows.shape[1]
        quantized: StreamedModel | Callable[[list[int]], Tensor]
        if backend is None:
            quantized = StreamedModel(Checkpoint(scored), device)
        else:
            quantized = load(
                scored.name,
                revision=scored.revision,
                backend=backend,
                context=length,
                threads=self._threads,
                trust_remote_code=scored.trust_remote_code,
            ).logits
        home().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home()) as scratch:
            store = Store(Path(scratch), available_memory() // 4, device)
            streamed = StreamedModel(Checkpoint(self._original), device)
            return score(Original(streamed, passage, store), quantized, Tracker({SCORING: 1.0}, self._on_progress))

    def _seen(self, tokenizer: PreTrainedTokenizerBase, own_text: bool) -> Seen:
        """What the result was calibrated on. Where that was not kept, it is read again for the user's own text."""
        record = self._origin
        if not (isinstance(record, Record) and record.calibration_tokens):
            return Seen()
        if (kept := read_seen_text(record.id)) or not own_text:
            return Seen.from_bytes(kept)
        recipe = record.recipe
        try:
            settings = recipe.calibration, recipe.samples, recipe.length, recipe.seed
            return calibration_windows(tokenizer, *settings, pictures=PictureTable(self._original)).seen
        except QuantUIError:
            self._warn("Its calibration text is not at hand. If this text overlaps that, the score is too good.")
            return Seen()

    @cached_property
    def _digest(self) -> str:
        return weights_digest(self._original)

    @cached_property
    def _job_report(self) -> Report:
        return self.report(self.text(None, REPORT_WINDOWS, REPORT_LENGTH))


def _lacks_only_spare_rows(scored: Source, original: Source) -> bool:
    """llama.cpp's converter cuts Gemma 3's table where the tokens of text end."""
    if not scored.lone_gguf or model_spec(scored).vocab > model_spec(original).vocab:
        return False
    for each in (scored, original):
        fetch_side_files(each)
    kept, whole = (Checkpoint(each).tokenizer().get_vocab().items() for each in (scored, original))
    return len(kept & whole) >= _LEAST_ALIKE * len(whole)
