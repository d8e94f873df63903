"""Measures several models beside their original, one in memory at a time."""

import gc
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from quantui.backends.cuda.support import usable_gpus
from quantui.backends.footprint import IMPORT_BYTES, expert_bytes
from quantui.backends.registry import choose_backend
from quantui.calibration.activations import Store
from quantui.core.child import explain
from quantui.core.errors import QuantUIError
from quantui.core.paths import home
from quantui.core.progress import OnProgress, Progress
from quantui.core.tracker import CHECKING, DOWNLOADING, PREPARING, SCORING, Tracker, stage_key
from quantui.core.units import format_size
from quantui.engine.bench import Timer
from quantui.engine.context import Footprint
from quantui.engine.model import Model
from quantui.engine.opening import Running, open_model
from quantui.engine.reply import DEFAULT_BATCH, DEFAULT_CONTEXT, KV_BITS
from quantui.engine.template_override import check_template
from quantui.evaluation.answers import answer_rows, prompt_lengths
from quantui.evaluation.compared import ORIGINAL, TIMING, Compared, Figures, Question
from quantui.evaluation.entrants import Entrant, Settings
from quantui.evaluation.evaluate import Comparison
from quantui.evaluation.original import is_original
from quantui.evaluation.score import Original, ScoringText, score
from quantui.evaluation.task import Task
from quantui.formats.reader import Checkpoint
from quantui.hardware.gpu import probe_gpus
from quantui.hardware.memory import available_memory, trim_heap
from quantui.models.registry import running_spec
from quantui.models.streamed import StreamedModel
from quantui.results.record import Report
from quantui.sources.digest import weights_digest
from quantui.sources.source import Source, fetch, fetch_side_files

logger = logging.getLogger(__name__)

_LOADING, _ANSWERING, _STANDARD = "Loading", "Answering with", "lm-eval with"
_TIMED_PROMPT, _TIMED_REPLY = 128, 64  # As the Models tab times a result.
_LEAST_ALIKE = 0.95  # A converter respells some added tokens.
_MEMORY_REMEDY = "Close other programs, or unload the chat models."
_CPU = torch.device("cpu")


class Contest:
    """Making one refuses all that can be refused, and only then downloads weights."""

    def __init__(
        self,
        entrants: Sequence[Entrant],
        original: Source,
        task: Task | None,
        settings: Settings,
        on_progress: OnProgress | None,
    ) -> None:
        self._entrants, self._original = entrants, Entrant(ORIGINAL, original, None)
        self._task, self._settings, self._backend = task, settings, choose_backend(settings.backend)
        self._warnings = dict.fromkeys(task.notes if task else ())
        self._tracker = self._new_tracker(on_progress)
        self._originals: dict[bytes, Original] = {}
        everyone = [self._original, *entrants]

        self._tracker.steps(PREPARING, "steps")(0, 1)
        pairs = [
            Comparison(each.source, original, each.record, settings.threads, None, self._warn) for each in entrants
        ]
        self._check_tokenizers()
        self._texts = [pair.text(settings.text, settings.windows, settings.length) for pair in pairs]
        if not all(text.windows.equal(self._texts[0].windows) for text in self._texts):
            self._warn("Each KL leaves out the text that its model was calibrated on, so they are not all of one text.")
        self._contexts = self._check_task(everyone)
        self._standard = None
        if settings.lm_eval:
            from quantui.evaluation.harness import StandardTasks  # lm-eval is an extra.

            self._standard = StandardTasks(settings.lm_eval, settings.lm_eval_limit)

        for each in everyone:
            self._tracker.size = each.name
            fetch(each.source, self._tracker.steps(DOWNLOADING, "bytes"))
        self._tracker.size = ""
        self._tracker.steps(CHECKING, "steps")(0, 1)
        digest = cache(lambda: weights_digest(original))
        for each, pair in zip(entrants, pairs, strict=True):
            if each.record:
                is_original(each.record, original, digest(), each.source, partial(_job_report, pair), self._warn)

        vram = sum(gpu.free_bytes for gpu in usable_gpus(probe_gpus()[0])) if self._backend == "cuda" else 0
        self._free = available_memory() + IMPORT_BYTES + vram  # This process has made its imports.
        self._figures = {each.name: self._sized(each) for each in everyone}

    def run(self, on_figures: Callable[[Compared], None], folder: Path | None = None) -> Compared:
        """`on_figures` gets all that is known so far, whenever that grows. Activations may wait in `folder`."""
        self._on_figures = on_figures
        self._note(self._original, kl=0.0, top1=1.0)
        home().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder or home()) as scratch:
            store = Store(Path(scratch), available_memory() // 4, _CPU)
            for entrant, text in zip(self._entrants, self._texts, strict=True):
                with self._turn_of(entrant):
                    self._score(entrant, text, store)
            self._originals.clear()
        for entrant in (self._original, *self._entrants):
            with self._turn_of(entrant):
                self._run(entrant)
            gc.collect()
            trim_heap()
            torch.cuda.empty_cache()
        return self._so_far()

    def _check_tokenizers(self) -> None:
        """Vocabularies of one size may still differ, and KL between them would mean nothing."""
        vocabularies = {}
        for each in (self._original, *self._entrants):
            fetch_side_files(each.source)
            own = vocabularies[each.name] = Checkpoint(each.source).tokenizer().get_vocab().items()
            if len(own & vocabularies[ORIGINAL]) < _LEAST_ALIKE * len(vocabularies[ORIGINAL]):
                raise QuantUIError(
                    f"{each.source.name} and {self._original.source.name} have different vocabularies. "
                    "Compare only models that were made from one original."
                )

    def _check_task(self, everyone: Sequence[Entrant]) -> dict[str, int]:
        """The context that each needs."""
        settings, contexts, lengths = self._settings, {}, {}
        if settings.chat_template is not None:
            check_template(settings.chat_template)
        for each in everyone:
            context = max(_TIMED_PROMPT, DEFAULT_CONTEXT if settings.lm_eval else 0)
            if self._task:
                lengths[each.name] = prompt_lengths(
                    each.source, self._task.rows, settings.reasoning, settings.context, settings.chat_template
                )
                context = max(context, min(max(lengths[each.name]) + settings.max_tokens, settings.context))
                if lengths[each.name] != lengths[ORIGINAL]:
                    self._warn(
                        f"The chat template or tokenizer of {each.name} writes the prompts differently from the "
                        "original's, so its score shows that too, and not only what quantizing cost."
                    )
            contexts[each.name] = context
        return contexts

    def _sized(self, entrant: Entrant) -> Figures:
        source, memory = entrant.source, self._footprint(entrant.source).needed_bytes(DEFAULT_CONTEXT)
        size = sum(file.stat().st_size for file in source.weight_files())
        return Figures(
            name=entrant.name, model=source.name, size_bytes=size, memory_bytes=memory, fits=memory <= self._free
        )

    def _footprint(self, source: Source) -> Footprint:
        return Footprint([source], self._backend, KV_BITS[0])

    def _score(self, entrant: Entrant, text: ScoringText, store: Store) -> None:
        key = text.windows.numpy().tobytes()
        # Taken out meanwhile, since a failure may leave it halfway through a block.
        original = self._originals.pop(key, None) or Original(
            StreamedModel(Checkpoint(self._original.source), _CPU), text, store, shared=True
        )
        report = score(original, StreamedModel(Checkpoint(entrant.source), _CPU), self._tracker)
        self._originals[key] = original
        if self._figures[ORIGINAL].ppl is None:
            self._note(self._original, ppl=report.source_ppl)
        self._note(entrant, kl=report.kl, top1=report.top1, ppl=report.ppl)

    def _run(self, entrant: Entrant) -> None:
        source, settings, steps = entrant.source, self._settings, self._tracker.steps
        needed = self._footprint(source).needed_bytes(self._contexts[entrant.name])
        if needed > self._free and not expert_bytes(running_spec(source), None)[0]:  # Experts can stay on disk.
            self._warn(
                f"Running {entrant.name} takes {format_size(needed)} of memory, and {format_size(self._free)} is "
                f"free, so it has no speed or task score. {_MEMORY_REMEDY}"
            )
            return
        running = Running(
            settings.backend, self._contexts[entrant.name], settings.threads, chat_template=settings.chat_template
        )
        processor, decoder, speculator = open_model(source, running, on_step=steps(_LOADING, "steps"))
        timing, timer = steps(TIMING, "steps"), Timer(decoder, processor.vocab, depth=0)
        timing(0, 1)
        reply = timer.decode_rate(min(_TIMED_REPLY, processor.context))
        prompt = timer.prompt_rate(min(_TIMED_PROMPT, processor.context))
        timing(1, 1)
        self._note(entrant, backend=processor.backend, tokens_per_second=reply, prompt_tokens_per_second=prompt)
        batch = min(DEFAULT_BATCH, self._footprint(source).slots(processor.context, self._free))
        if self._task:
            answers = answer_rows(
                Model(processor, decoder, speculator),
                self._task.rows,
                max_tokens=settings.max_tokens,
                reasoning=settings.reasoning,
                batch=batch,
                on_step=steps(_ANSWERING, "rows"),
            )
            self._note(entrant, answers=tuple(answers))
        if self._standard:
            self._note(entrant, lm_eval=self._standard.run(processor, decoder, batch, steps(_STANDARD, "requests")))

    @contextmanager
    def _turn_of(self, entrant: Entrant) -> Iterator[None]:
        """Its failure is its own."""
        self._tracker.size = entrant.name
        try:
            yield
        except Exception as error:
            message, foreseen = explain(error, _MEMORY_REMEDY)
            if not foreseen:
                logger.error("Unexpected error with %s", entrant.name, exc_info=error)
            self._note(entrant, error=self._figures[entrant.name].error or message)

    def _note(self, entrant: Entrant, **figures: Any) -> None:
        self._figures[entrant.name] = replace(self._figures[entrant.name], **figures)
        self._on_figures(self._so_far())

    def _warn(self, message: str) -> None:
        self._warnings[message] = None

    def _so_far(self) -> Compared:
        original, *models = self._figures.values()
        rows, text = self._task.rows if self._task else (), self._texts[0]
        return Compared(
            original=original,
            models=tuple(models),
            free_bytes=self._free,
            text=text.name,
            tokens=text.windows.numel() if text.scored is None else int(text.scored[:, 1:].sum()),
            task=self._task.name if self._task else None,
            rows=tuple(Question(row.place, row.prompt, row.expected_text, row.match) for row in rows),
            max_tokens=self._settings.max_tokens,
            warnings=tuple(self._warnings),
        )

    def _new_tracker(self, on_progress: OnProgress | None) -> Tracker:
        """The shares are rough, so it tells no time left."""

        def report(progress: Progress) -> None:
            if on_progress:
                on_progress(replace(progress, seconds_left=None))

        rows, standard = len(self._task.rows) if self._task else 0, bool(self._settings.lm_eval)
        each = {_LOADING: 2.0, TIMING: 2.0, _ANSWERING: rows / 2, _STANDARD: 200.0 * standard}
        shares = {
            stage_key(stage, one.name): share
            for one in (self._original, *self._entrants)
            for stage, share in each.items()
        }
        return Tracker(shares | {stage_key(SCORING, one.name): 30.0 for one in self._entrants}, report)


def _job_report(pair: Comparison) -> Report:
    return pair.score().report
