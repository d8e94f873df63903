"""Loads all that a scheduler needs. What can be refused is refused before any weights are downloaded."""

import logging
from dataclasses import dataclass

from quantui.backends.decoder import Decoder
from quantui.backends.opening import open_decoder
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError, require_range
from quantui.core.progress import OnStep, ignore_steps
from quantui.engine.draft_model import DraftModel, check_vocabulary
from quantui.engine.drafter import Drafter
from quantui.engine.processor import Processor
from quantui.engine.reply import MAX_CONTEXT, check_drafting, check_kv_bits
from quantui.engine.speculation import Speculator
from quantui.formats.reader import Checkpoint
from quantui.hardware.cpu import choose_threads
from quantui.models.registry import running_spec
from quantui.models.validation import check_tensors
from quantui.sources.source import Source, fetch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    """How a model is run."""

    backend: str
    context: int
    threads: int | None
    kv_bits: int = 16
    speculation: bool = True
    draft: Source | None = None
    looks_up: bool = True
    """Whether guesses also come from the text so far."""


def open_model(
    source: Source, running: Running, on_download: OnStep = ignore_steps, on_step: OnStep = ignore_steps
) -> tuple[Processor, Decoder, Speculator | None]:
    require_range("context length", running.context, 2, MAX_CONTEXT)
    threads = choose_threads(running.threads)
    choose_backend(running.backend)
    check_kv_bits(running.kv_bits)
    check_drafting(running.speculation, running.draft)
    checkpoint, draft = _checked(source), running.draft and _checked(running.draft)
    if draft:
        check_vocabulary(checkpoint, draft)

    def opened(own: Checkpoint, context: int) -> tuple[str, Decoder]:
        fetch(own.source, on_step=on_download)
        backend, decoder = open_decoder(own, running.backend, context, threads, on_step, running.kv_bits)
        if draft and not decoder.most_drafted:
            raise QuantUIError(
                f"Drafting needs QuantUI's own decoder, and {own.source.name} runs in transformers' code. "
                f"{decoder.general_path} Leave the draft model out."
            )
        return backend, decoder

    spec = running_spec(source)
    context = min(running.context, spec.max_positions)
    backend, decoder = opened(checkpoint, context)
    drafter: Drafter | None = None
    if draft:
        small = running_spec(draft.source)
        reach = min(context + decoder.most_drafted, small.steady_positions or small.max_positions)
        drafter = DraftModel(opened(draft, reach)[1], reach, min(spec.vocab, small.vocab))
    speculates = running.speculation and decoder.most_drafted
    speculator = Speculator(decoder.most_drafted, drafter, running.looks_up) if speculates else None
    return Processor(checkpoint, backend, context, decoder.general_path), decoder, speculator


def _checked(source: Source) -> Checkpoint:
    spec, checkpoint = running_spec(source), Checkpoint(source)  # Refuses an unreadable format.
    for note in source.notes:
        log.warning("%s", note)
    check_tensors(source, spec)
    return checkpoint
