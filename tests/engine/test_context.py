from types import SimpleNamespace

import pytest

from quantui.backends.footprint import IMPORT_BYTES
from quantui.engine.context import Footprint
from quantui.hardware.gpu import CONTEXT_BYTES
from quantui.sources.source import inspect_source

TOKEN_BYTES = 2 * 2 * 2 * (2 * 32 + 4)  # Keys and values, of two blocks with two heads each.


@pytest.fixture
def source(tiny_model):
    return inspect_source(tiny_model(max_position_embeddings=65_536))


def leaving(source, tokens):
    """Free bytes, of which the share for caches holds so many tokens."""
    return IMPORT_BYTES + source.weight_bytes + round(tokens * TOKEN_BYTES / 0.8)


def test_the_context_grows_with_memory_up_to_the_models_own(source):
    wide, narrow = (Footprint([source], "avx2", bits) for bits in (16, 8))
    assert [wide.fitting_context(leaving(source, room)) for room in (-5, 20_500, 10**6)] == [4096, 20_480, 65_536]
    assert narrow.fitting_context(leaving(source, 20_500)) == 37_888
    assert wide.slots_beside(20_480, leaving(source, 20_500)) == 1
    assert wide.slots_beside(65_536, leaving(source, 100_000)) == 12


def test_it_stops_where_the_rope_frequencies_would_change(tiny_model):
    source = inspect_source(tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    assert Footprint([source], "avx2", 16).fitting_context(10**12) == 4096


def test_on_a_gpu_it_leaves_room_for_the_model_beside_it(source, monkeypatch):
    footprint, room = Footprint([source], "cuda", 16), 4 * 20_500 * TOKEN_BYTES
    gpu = SimpleNamespace(free_bytes=CONTEXT_BYTES + footprint.weight_bytes + room)
    monkeypatch.setattr("quantui.engine.context.probe_gpus", lambda: ([gpu], ""))
    monkeypatch.setattr("quantui.engine.context.usable_gpus", list)
    assert [footprint.fitting_context(10**12, beside) for beside in (0, room // 2)] == [20_480, 10_240]


def test_there_are_only_as_many_slots_as_memory_has_full_contexts_for(source):
    loaded, cache = IMPORT_BYTES + source.weight_bytes, 4096 * TOKEN_BYTES
    assert [Footprint([source], "avx2", 16).slots(4096, loaded + room * cache) for room in (-1, 4, 1000)] == [1, 3, 16]
    assert Footprint([source], "avx2", 8).slots(4096, loaded + 4 * cache) == 6
    assert Footprint([source, source], "avx2", 16).slots(4096, loaded + source.weight_bytes + 8 * cache) == 3
