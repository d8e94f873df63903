"""Loads all that a scheduler needs. What can be refused is refused before any weights are downloaded."""

import logging
from dataclasses import dataclass

from quantui.backends.decoder import MOST_DRAFTED, Decoder
from quantui.backends.drafter import Drafter
from quantui.backends.native import NativeDecoder
from quantui.backends.opening import general_path, open_decoder, require_cache
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError, require_range
from quantui.core.progress import OnStep, ignore_steps
from quantui.engine.draft_model import DraftModel, check_vocabulary
from quantui.engine.processor import Processor
from quantui.engine.reply import MAX_CONTEXT, check_drafting, check_kv_bits
from quantui.engine.speculation import Speculator
from quantui.engine.template_override import check_template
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
    chat_template: str | None = None
    """Jinja source, in place of the model's own."""


def open_model(
    source: Source, running: Running, on_download: OnStep = ignore_steps, on_step: OnStep = ignore_steps
) -> tuple[Processor, Decoder, Speculator | None]:
    require_range("context length", running.context, 2, MAX_CONTEXT)
    threads = choose_threads(running.threads)
    chosen = choose_backend(running.backend)
    check_kv_bits(running.kv_bits)
    check_drafting(running.speculation, running.draft)
    if running.chat_template is not None:
        check_template(running.chat_template)
    checkpoint, draft = _checked(source), running.draft and _checked(running.draft)
    spec = running_spec(source)
    context = min(running.context, spec.max_positions)
    require_cache(running.kv_bits, general_path(spec, chosen, context))
    if draft:
        small = running_spec(draft.source)
        reach = min(context + MOST_DRAFTED, small.steady_positions or small.max_positions)
        check_vocabulary(checkpoint, draft)
        _refuse_drafting(source, general_path(spec, chosen, context))
        _refuse_drafting(draft.source, general_path(small, chosen, reach))
        if context > (spec.steady_positions or context):
            _refuse_drafting(source, f"Its RoPE frequencies change past a context of {spec.steady_positions:,} tokens.")

    def opened(own: Checkpoint, length: int) -> tuple[str, Decoder]:
        fetch(own.source, on_step=on_download)
        backend, decoder = open_decoder(own, running.backend, length, threads, on_step, running.kv_bits)
        if draft and not decoder.most_drafted:
            _refuse_drafting(own.source, f"The {backend} backend cannot take its tokens back.")
        return backend, decoder

    backend, decoder = opened(checkpoint, context)
    processor = Processor(checkpoint, backend, context, decoder.general_path, running.chat_template, running.threads)
    if not (running.speculation and decoder.most_drafted):
        return processor, decoder, None
    drafter = DraftModel(opened(draft, reach)[1], reach, min(spec.vocab, small.vocab)) if draft else _own_layer(decoder)
    return processor, decoder, Speculator(decoder.most_drafted, drafter, running.looks_up)


def _refuse_drafting(source: Source, obstacle: str) -> None:
    if obstacle:
        raise QuantUIError(f"Drafting does not work with {source.name}. {obstacle} Leave the draft model out.")


def _own_layer(decoder: Decoder) -> Drafter | None:
    try:
        return decoder.open_prediction_layer() if isinstance(decoder, NativeDecoder) else None
    except QuantUIError as error:
        log.warning("The model runs without its multi-token-prediction layer. %s", error)
        return None


def _checked(source: Source) -> Checkpoint:
    spec, checkpoint = running_spec(source), Checkpoint(source)  # Refuses an unreadable format.
    for note in source.notes:
        log.warning("%s", note)
    check_tensors(source, spec)
    return checkpoint
