"""What each decoder pass holds."""

import numpy as np
import pytest

from quantui.backends.footprint import IMPORT_BYTES, PROMPT_CHUNK
from quantui.core.errors import QuantUIError
from quantui.engine.generation import Setup
from quantui.engine.model import open_model
from quantui.engine.reply import Sampling, Steering
from quantui.server.orders import ApiError, Order, Piece
from quantui.server.scheduler import PROMPT_BESIDE_REPLIES, Scheduler
from quantui.server.worker_process import count_slots
from quantui.sources.source import inspect_source

NO_END = Steering(logit_bias=((2, -100),))


@pytest.fixture
def decoder_and_setup(tiny_quantized):
    checkpoint, decoder, backend, context = open_model(tiny_quantized(), "auto", 1024, 1, None, False, lambda *_: None)
    return decoder, Setup(checkpoint, backend, context)


@pytest.fixture
def scheduler(decoder_and_setup):
    decoder, setup = decoder_and_setup
    return Scheduler(setup, decoder, slots=3)


@pytest.fixture
def passes(decoder_and_setup, monkeypatch):
    """The steps of each pass."""
    decoder, seen = decoder_and_setup[0], []
    forward = decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda steps: seen.append(steps) or forward(steps))
    return seen


def order(prompt, max_tokens, **fields):
    return Order(texts=(prompt,), sampling=Sampling(max_tokens=max_tokens, seed=0), steering=NO_END, **fields)


def submit(scheduler, request, order):
    scheduler.submit(request, scheduler.prepare(request, order))


def finish(scheduler):
    """The requests in the order that they ended, with their texts or errors."""
    texts, ended = {}, {}
    while scheduler.busy:
        for request, event in scheduler.run_pass():
            if isinstance(event, Piece):
                texts[request] = texts.get(request, "") + event.text
            if isinstance(event, ApiError) or event.finish_reason:
                ended[request] = event if isinstance(event, ApiError) else texts[request]
    return ended


def test_requests_share_passes_and_a_freed_slot_is_taken_at_once(scheduler, passes):
    for request, length in enumerate((10, 2, 10, 8)):
        submit(scheduler, request, order([10 + request] * 5, length))
    assert len(finish(scheduler)) == 4
    assert [len(steps) for steps in passes] == [3] * 10


def test_a_long_prompt_holds_up_neither_replies_nor_short_prompts(scheduler, passes):
    submit(scheduler, 0, order([5], 20))
    scheduler.run_pass()
    submit(scheduler, 1, order([6] * 1000, 1))
    submit(scheduler, 2, order([7] * 10, 1))
    assert list(finish(scheduler)) == [2, 0, 1]
    assert all(steps[0][:2] == (0, position) for position, steps in enumerate(passes[:20]))
    sizes = [sum(len(step.tokens) for step in steps) for steps in passes]
    assert (max(sizes[:20]), max(sizes[20:])) == (1 + PROMPT_BESIDE_REPLIES, PROMPT_CHUNK)


def test_short_prompts_that_keep_coming_do_not_starve_a_long_one(scheduler):
    submit(scheduler, 0, order([6] * 900, 1))
    for request in range(1, 41):
        submit(scheduler, request, order([10 + request] * 100, 1))
    assert list(finish(scheduler)).index(0) < 12


def test_a_withdrawn_request_leaves_a_cache_that_is_right_to_reuse(scheduler, decoder_and_setup):
    prompt = np.random.default_rng(0).integers(3, 259, 400).tolist()
    submit(scheduler, 0, order(prompt, 8, n=5))
    scheduler.run_pass()
    scheduler.withdraw(0)
    assert not scheduler.busy
    submit(scheduler, 1, order(prompt, 8))
    reused = finish(scheduler)
    scheduler.release_caches()
    submit(scheduler, 1, order(prompt, 8))
    assert finish(scheduler) == reused


def test_a_shared_opening_does_not_cost_another_conversation_its_cache(scheduler, passes):
    for request, prompt in enumerate(([5] * 100, [5] * 10 + [6] * 90, [5] * 101)):
        submit(scheduler, request, order(prompt, 1))
        finish(scheduler)
    assert [steps[0][:2] for steps in passes] == [(0, 0), (1, 0), (0, 100)]


def test_a_pass_that_fails_ends_its_requests_and_no_others(scheduler, decoder_and_setup, monkeypatch):
    def out_of_memory(steps):
        raise QuantUIError("There is not enough memory.")

    for request in range(4):
        submit(scheduler, request, order([10 + request], 2))
    with monkeypatch.context() as patch:
        patch.setattr(decoder_and_setup[0], "forward", out_of_memory)
        assert [(request, error.status) for request, error in scheduler.run_pass()] == [(0, 500), (1, 500), (2, 500)]
    assert [type(ending) for ending in finish(scheduler).values()] == [str]


def test_logits_that_are_not_numbers_end_one_request(scheduler, decoder_and_setup, monkeypatch):
    forward = decoder_and_setup[0].forward

    def spoiled(steps):
        logits = forward(steps)
        logits[[step.slot == 0 for step in steps]] = np.nan
        return logits

    monkeypatch.setattr(decoder_and_setup[0], "forward", spoiled)
    for request in range(2):
        submit(scheduler, request, order([10], 3))
    damaged, whole = finish(scheduler).values()
    assert "not a number" in damaged.message
    assert isinstance(whole, str)


def test_there_are_only_as_many_slots_as_memory_has_full_contexts_for(tiny_model):
    source, cache = inspect_source(tiny_model()), 2 * 2 * 2 * 4096 * (2 * 32 + 4)
    loaded = IMPORT_BYTES + source.weight_bytes
    assert [count_slots(source, "avx2", 4096, loaded + room * cache) for room in (-1, 4, 1000)] == [1, 3, 16]
