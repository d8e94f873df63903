"""Chooses the decoder that will run a model."""

import logging

from quantui.backends.decoder import Decoder
from quantui.backends.footprint import NO_8_BIT_CACHE, graph_to_run
from quantui.backends.library import fastest_native, why_none_is_native
from quantui.backends.native import NativeDecoder
from quantui.backends.registry import choose_backend
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep, ignore_steps
from quantui.formats.reader import Checkpoint
from quantui.models.registry import running_spec
from quantui.models.spec import ModelSpec
from quantui.models.validation import check_tensors

log = logging.getLogger(__name__)


def open_decoder(
    checkpoint: Checkpoint,
    backend: str,
    context: int,
    threads: int,
    on_step: OnStep = ignore_steps,
    cache_bits: int = 16,
) -> tuple[str, Decoder]:
    """The backend that will run this model, and its decoder."""
    chosen = choose_backend(backend)
    spec = running_spec(checkpoint.source)
    check_tensors(checkpoint.source, spec)
    if chosen == "cuda":
        obstacle = general_path(spec, chosen, context) or _lacks_cache(cache_bits)
        opened = obstacle or _open_cuda(checkpoint, context, threads, on_step)
        if not isinstance(opened, str):
            return chosen, opened
        if backend != "auto":
            raise QuantUIError(f"The cuda backend cannot run this model. {opened} Choose auto to run it on the CPU.")
        log.warning("Using the CPU, since the cuda backend cannot run this model. %s", opened)
        chosen = fastest_native() or "torch"
    if chosen == "torch" and backend == "auto":
        log.warning("Using the slow torch backend. %s", why_none_is_native())
    if not (reason := general_path(spec, chosen, context)):
        return chosen, NativeDecoder(checkpoint, chosen, context, threads, on_step, cache_bits)
    require_cache(cache_bits, reason)
    from quantui.backends.transformers_decoder import TransformersDecoder  # Seconds' worth of imports.

    return chosen, TransformersDecoder(checkpoint, chosen, context, threads, on_step, reason)


def general_path(spec: ModelSpec, backend: str, context: int) -> str:
    """Why transformers would run the model on this backend, or an empty string."""
    if isinstance(graph := graph_to_run(spec, context), str):
        return graph
    return "The torch backend has no decoder of its own." if backend == "torch" else ""


def require_cache(bits: int, why_general: str) -> None:
    if bits != 16 and why_general:
        raise QuantUIError(f"Only QuantUI's own decoder has an 8-bit KV cache. {why_general} Use a 16-bit cache.")


def _lacks_cache(bits: int) -> str:
    return "" if bits == 16 else NO_8_BIT_CACHE


def _open_cuda(checkpoint: Checkpoint, context: int, threads: int, on_step: OnStep) -> Decoder | str:
    try:
        from quantui.backends.cuda.decoder import open_cuda
    except ImportError as error:
        return f"Triton cannot be imported ({error})."
    return open_cuda(checkpoint, context, threads, on_step)
