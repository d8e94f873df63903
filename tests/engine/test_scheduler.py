"""What each decoder pass holds."""

import numpy as np
import pytest

from quantui.backends.footprint import PROMPT_CHUNK
from quantui.core.errors import QuantUIError
from quantui.engine.opening import Running, open_model
from quantui.engine.reply import CHAT_DEFAULTS, ExtraSampling, Sampling
from quantui.engine.request import CompletionOutput, Paused, Request, review_request
from quantui.engine.scheduler import PREFILL_BESIDE_DECODE, Scheduler
from quantui.engine.sequence import sequences_of
from quantui.engine.worker import _contexts_served
from quantui.models.registry import model_spec
from quantui.sources.source import inspect_source

NO_END = ExtraSampling(logit_bias=((2, -100),))


@pytest.fixture
def opened(tiny_quantized):
    return open_model(inspect_source(tiny_quantized()), Running("auto", 1024, 1))


@pytest.fixture
def decoder(opened):
    return opened[1]


@pytest.fixture
def scheduler(decoder):
    return Scheduler(decoder, slots=3)


@pytest.fixture
def submit(scheduler, opened):
    return lambda request_id, request: scheduler.add(sequences_of(opened[0], request_id, request)[1])


@pytest.fixture
def passes(decoder, monkeypatch):
    """The steps of each pass."""
    forward, seen = decoder.forward, []
    monkeypatch.setattr(decoder, "forward", lambda steps: seen.append(steps) or forward(steps))
    return seen


def completion(prompt, max_tokens, **fields):
    sampling = Sampling(max_tokens=max_tokens, seed=0)
    return Request(texts=(prompt,), sampling=sampling, defaults=CHAT_DEFAULTS, extra=NO_END, **fields)


def finish(scheduler):
    """The requests in the order that they ended, with their texts or errors."""
    texts, ended = {}, {}
    while scheduler.busy:
        for request, event in scheduler.step():
            if isinstance(event, CompletionOutput):
                texts[request] = texts.get(request, "") + event.text
            if isinstance(event, Exception) or event.finish_reason:
                ended[request] = event if isinstance(event, Exception) else texts[request]
    return ended


def test_requests_share_passes_and_a_freed_slot_is_taken_at_once(scheduler, submit, passes):
    for request, length in enumerate((10, 2, 10, 8)):
        submit(request, completion([10 + request] * 5, length))
    assert len(finish(scheduler)) == 4
    assert [len(steps) for steps in passes] == [3] * 10


def test_a_long_prompt_holds_up_neither_replies_nor_short_prompts(scheduler, submit, passes):
    submit(0, completion([5], 20))
    scheduler.step()
    submit(1, completion([6] * 1000, 1))
    submit(2, completion([7] * 10, 1))
    assert list(finish(scheduler)) == [2, 0, 1]
    assert all(steps[0][:2] == (0, position) for position, steps in enumerate(passes[:20]))
    sizes = [sum(len(step.tokens) for step in steps) for steps in passes]
    assert (max(sizes[:20]), max(sizes[20:])) == (1 + PREFILL_BESIDE_DECODE, PROMPT_CHUNK)


def test_short_prompts_that_keep_coming_do_not_starve_a_long_one(scheduler, submit):
    submit(0, completion([6] * 900, 1))
    for request in range(1, 41):
        submit(request, completion([10 + request] * 100, 1))
    assert list(finish(scheduler)).index(0) < 12


def test_an_aborted_request_leaves_a_cache_that_is_right_to_reuse(scheduler, submit):
    prompt = np.random.default_rng(0).integers(3, 259, 400).tolist()
    submit(0, completion(prompt, 8, n=5))
    scheduler.step()
    scheduler.abort(0)
    assert not scheduler.busy
    submit(1, completion(prompt, 8))
    reused = finish(scheduler)
    scheduler.release_caches()
    submit(1, completion(prompt, 8))
    assert finish(scheduler) == reused


def test_a_shared_opening_does_not_cost_another_conversation_its_cache(scheduler, submit, passes):
    for request, prompt in enumerate(([5] * 100, [5] * 10 + [6] * 90, [5] * 101)):
        submit(request, completion(prompt, 1))
        finish(scheduler)
    assert [steps[0][:2] for steps in passes] == [(0, 0), (1, 0), (0, 100)]


def test_a_paused_request_keeps_its_slot_and_computes_nothing_until_it_is_resumed(scheduler, submit, passes):
    submit(0, completion([5] * 200, 2, time_slice=0))
    assert scheduler.step() == [(0, Paused())]
    for request in range(1, 5):
        submit(request, completion([10 + request], 2))
    assert list(finish(scheduler)) == [1, 2, 3, 4]
    scheduler.resume(0)
    assert [type(event) for _, event in scheduler.step()] == [CompletionOutput, Paused]
    assert [step.position for steps in passes for step in steps if step.slot == 0] == [0, PROMPT_CHUNK]


def test_chats_share_one_cache_and_a_review_leaves_it_alone(scheduler, submit, passes):
    first, second = (completion([token] * 9, 1, one_cache=True) for token in (5, 6))
    for request in (first, second, *[review_request("Hi", [7, 8], 2)] * 3, second):
        submit(0, request)
        finish(scheduler)
    assert [steps[0][:2] for steps in passes] == [(0, 0), (0, 0), (1, 0), (2, 0), (1, 0), (0, 8)]


def test_a_pass_that_fails_ends_its_requests_and_no_others(scheduler, submit, decoder, monkeypatch):
    def out_of_memory(steps):
        raise QuantUIError("There is not enough memory.")

    for request in range(4):
        submit(request, completion([10 + request], 2))
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "forward", out_of_memory)
        assert [(request, type(error)) for request, error in scheduler.step()] == [(n, QuantUIError) for n in range(3)]
    assert [type(ending) for ending in finish(scheduler).values()] == [str]


def test_a_newcomer_with_no_room_for_its_cache_spoils_no_other_reply(scheduler, submit, decoder, monkeypatch):
    def room_for_one(steps, forward=decoder.forward):
        logits = forward(steps)
        if any(6 in step.tokens[1:] for step in steps):
            raise QuantUIError("There is not enough memory.")
        return logits

    submit(0, completion([5], 8))
    alone = finish(scheduler)[0]
    monkeypatch.setattr(decoder, "forward", room_for_one)
    submit(0, completion([5], 8))
    submit(1, completion([6] * 9, 8, n=2))
    ended = finish(scheduler)
    assert (ended[0], type(ended[1])) == (alone, QuantUIError)


def test_logits_that_are_not_numbers_end_one_request(scheduler, submit, decoder, monkeypatch):
    forward = decoder.forward

    def spoiled(steps):
        logits = forward(steps)
        logits[[step.slot == 0 for step in steps]] = np.nan
        return logits

    monkeypatch.setattr(decoder, "forward", spoiled)
    for request in range(2):
        submit(request, completion([10], 3))
    damaged, whole = finish(scheduler).values()
    assert "not a number" in str(damaged)
    assert isinstance(whole, str)


def test_a_copy_loaded_past_the_steady_positions_serves_no_context_within_them(tiny_model):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    spec = model_spec(inspect_source(tiny_model(rope_parameters=rope)))
    assert [_contexts_served(spec, context) for context in (4096, 5000)] == [range(2, 4097), range(4097, 5001)]
