"""A source's `ModelSpec`, made once: by its family's own file if it has one, and otherwise by tracing."""

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.subprocess_call import call_in_subprocess
from quantui.formats.encoding import encoding_of
from quantui.hardware.memory import trim_heap
from quantui.models.families import granite_moe_spec, llama
from quantui.models.families.graphs import graph_of, may_have_graph, prediction_layer_of
from quantui.models.graph import Graph
from quantui.models.spec import GENERATES, MAX_BLOCKS, MAX_SIZE, ModelSpec
from quantui.models.stored_parts import StoredParts
from quantui.models.structure import Structure
from quantui.sources.model_classes import model_config, needs_own_code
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
    if describe := _own_file(source.config):
        return _once(repr(source.config), partial(describe, source.config))
    if source.config.get("model_type") == "granitemoe" and _has_usual_blocks(source.config):
        identity = "stated", repr(source.config), *source.tensors.items()
        return _once(identity, lambda: granite_moe_spec.describe(source) or _traced(source, like_llama=False))
    return _traced(source, like_llama=False)


def running_spec(source: Source) -> ModelSpec:
    """Enough to run the model. If it has a graph, it is not traced, and may have no sublayers."""
    if _own_file(source.config) or not may_have_graph(source.config.get("model_type")) or needs_own_code(source):
        return model_spec(source)
    return _once(("running", repr(source.config), *source.tensors.items()), partial(_untraced, source))


def _own_file(config: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], ModelSpec] | None:
    return _FAMILIES.get(str(config.get("model_type"))) if _has_usual_blocks(config) else None


def _has_usual_blocks(config: Mapping[str, Any]) -> bool:
    """Llama's blocks are all alike, and look only back."""
    return not config.get("per_layer_config") and bool(config.get("is_causal", True))


def _untraced(source: Source) -> ModelSpec:
    _check_counts(source.config)
    encoding_of(source)  # Refuses a format that cannot be read.
    whole = model_config(source)
    config = whole.get_text_config().to_dict()
    tied = bool(getattr(whole, "tie_word_embeddings", config.get("tie_word_embeddings")))
    graph, classes = _stored_graph(source, whole.model_type, config, tied), source.config.get("architectures")
    if isinstance(graph, str) or (classes and not GENERATES.search(str(classes))):
        return model_spec(source)  # Tracing either finds another way to run it, or says what is wrong.
    (vocab, hidden), heads = graph.head.shape, config["num_attention_heads"]
    return ModelSpec(
        model_type=whole.model_type,
        blocks=config["num_hidden_layers"],
        hidden=hidden,
        intermediate=max(max(weight.shape) for weight in graph.weights()),
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or hidden // heads,
        vocab=vocab,
        stated_positions=config["max_position_embeddings"],
        tied=tied,
        rope=config.get("rope_parameters") or {},
        graph=graph,
        prediction_layer=_prediction_layer(source, config, tied),
    )


def _stored_graph(source: Source, model_type: str, text_config: Mapping[str, Any], tied: bool) -> Graph | str:
    graph = graph_of(model_type, text_config)
    if isinstance(graph, Graph) and (name := StoredParts(source).mismatch(graph, tied)):
        return f"QuantUI's own decoder does not find {name} as it expects."
    return graph


def _prediction_layer(source: Source, text_config: Mapping[str, Any], tied: bool) -> Graph | None:
    """Configs go on naming one that was dropped in fine-tuning, so the tensors decide."""
    layer = prediction_layer_of(text_config)
    return layer if layer and not StoredParts(source).mismatch(layer, tied) else None


def traced(source: Source) -> tuple[ModelSpec, Structure]:
    """For any family, with all that it takes to run its blocks in transformers."""
    spec = _traced(source, model_spec(source).like_llama)
    assert spec.structure is not None
    return spec, spec.structure


def _traced(source: Source, like_llama: bool) -> ModelSpec:
    def make() -> ModelSpec:
        _check_counts(source.config)
        if source.trust_remote_code:
            fetch_side_files(source)
        failure = (
            f"transformers could not build {source.name} in the time and memory at hand. Check the sizes in "
            "its config.json, or close other programs."
        )
        spec = call_in_subprocess(_trace, source, like_llama, failure=failure)
        assert spec.structure
        config = spec.structure.text_config
        graph = _stored_graph(source, spec.model_type, config, spec.tied)
        layer = _prediction_layer(source, config, spec.tied) if isinstance(graph, Graph) else None
        return replace(spec, graph=graph, prediction_layer=layer)

    with _lock:
        return _once((repr(source.config), source.trust_remote_code and source.name, *source.tensors.items()), make)


def _trace(source: Source, like_llama: bool) -> ModelSpec:
    from quantui.models.tracing import trace

    spec = trace(source, like_llama)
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
