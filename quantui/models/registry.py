"""A source's `ModelSpec`, made once: by its family's own file if it has one, and otherwise by tracing."""

import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.subprocess_call import call_in_subprocess
from quantui.hardware.memory import trim_heap
from quantui.models.families import llama
from quantui.models.spec import MAX_BLOCKS, MAX_SIZE, ModelSpec
from quantui.models.structure import Structure
from quantui.sources.source import Source, fetch_side_files

_FAMILIES: dict[str, Callable[[Mapping[str, Any]], ModelSpec]] = {
    **dict.fromkeys(llama.FAMILIES, llama.describe),
}
_COUNT = re.compile(r"^(n|num|encoder|decoder)_\w*(layers?|experts|blocks)$|^depth$")
_SIZE = re.compile(r"^(hidden_size|d_model|n_embd|intermediate_size|vocab_size|head_dim|\w+_heads?)$")
_REMEMBERED = 8
_known: dict[int, ModelSpec] = {}
_lock = threading.Lock()


def model_spec(source: Source) -> ModelSpec:
    """For a family with no file, this takes some seconds the first time."""
    config = source.config
    # The native decoder's blocks are all alike, and look only back.
    usual = not config.get("per_layer_config") and config.get("is_causal", True)
    if usual and (describe := _FAMILIES.get(str(config.get("model_type")))):
        return _once(repr(config), partial(describe, config))
    return _traced(source, native=False)


def traced(source: Source) -> tuple[ModelSpec, Structure]:
    """For any family, with all that it takes to run its blocks in transformers."""
    spec = _traced(source, model_spec(source).native)
    assert spec.structure is not None
    return spec, spec.structure


def _traced(source: Source, native: bool) -> ModelSpec:
    def make() -> ModelSpec:
        _check_counts(source.config)
        if source.trust_remote_code:
            fetch_side_files(source)
        failure = (
            f"transformers could not build {source.name} in the time and memory at hand. Check the sizes in "
            "its config.json, or close other programs."
        )
        return call_in_subprocess(_trace, source, native, failure=failure)

    with _lock:
        return _once((repr(source.config), source.trust_remote_code and source.name, *source.tensors.items()), make)


def _trace(source: Source, native: bool) -> ModelSpec:
    from quantui.models.tracing import trace

    spec = trace(source, native)
    trim_heap()  # Its many small tensors would leave gaps for the rest of the job.
    return spec


def _once(identity: object, make: Callable[[], ModelSpec]) -> ModelSpec:
    key = hash(identity)
    _known[key] = found = _known.pop(key, None) or make()
    for oldest in list(_known)[:-_REMEMBERED]:
        _known.pop(oldest, None)
    return found


def _check_counts(settings: Mapping[str, Any]) -> None:
    """transformers would spend hours building what a damaged config asks for."""
    for key, value in settings.items():
        limit = MAX_BLOCKS if _COUNT.search(key) else MAX_SIZE if _SIZE.search(key) else None
        if isinstance(value, dict):
            _check_counts(value)
        elif limit and type(value) is int and value > limit:
            raise QuantUIError(f"config.json gives {key} as {value:,}. It must be at most {limit:,}.")
