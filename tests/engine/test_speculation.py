"""Guesses change how many passes a reply takes, and nothing else."""

import json
import random
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest

import quantui
from quantui.backends.decoder import MOST_DRAFTED, Step
from quantui.backends.drafter import Guess
from quantui.core.errors import QuantUIError
from quantui.engine import opening, speculation
from quantui.engine.lookup import Lookup
from quantui.engine.opening import Running, open_model
from quantui.engine.reply import CHAT_DEFAULTS, ExtraSampling, Sampling
from quantui.engine.request import Paused, Request
from quantui.engine.scheduler import Scheduler
from quantui.engine.sequence import sequences_of
from quantui.engine.speculation import Speculator
from quantui.sources.source import inspect_source

CONTEXT = 96
NO_END = ExtraSampling(ignore_eos=True)


@pytest.fixture(scope="module")
def opened(tiny_quantized):
    return open_model(inspect_source(tiny_quantized()), Running("auto", CONTEXT, 1))


class Oracle:
    """Knows the texts, and errs at every seventh place."""

    def __init__(self, texts, errs=lambda place: place % 7 == 0):
        self._texts, self._errs = texts, errs

    def release(self, slot):
        pass

    def catch_up(self, slot, tokens, budget):
        return True

    def guess(self, texts, guessed):
        def after(text):
            known = (own[len(text)] for own in self._texts if len(own) > len(text) and own[: len(text)] == text)
            return Guess(next(known, 2) ^ self._errs(len(text)), 0.95)

        return [after(text) for text in texts.values()]


def completion(prompt, extra=NO_END, fields=None, **sampling):
    settings = Sampling(**{"seed": 1, "temperature": 1.0, "max_tokens": 40} | sampling)
    return Request(texts=(prompt,), sampling=settings, defaults=CHAT_DEFAULTS, extra=extra, **fields or {})


def run(opened, speculator, requests, interrupt=False):
    """Each sequence's outputs without their timing, its tokens, and the passes that guesses saved."""
    processor, decoder, _ = opened
    scheduler, outputs, saved = Scheduler(decoder, 3, speculator), defaultdict(list), 0
    sequences = [sequences_of(processor, *each)[1] for each in enumerate(requests)]
    scheduler.add(each for own in sequences for each in own)
    passes = 0
    while scheduler.busy:
        for request, event in scheduler.step():
            if isinstance(event, Paused):
                scheduler.resume(request)
                continue
            saved += event.saved_pass
            outputs[request, event.sequence].append(
                event._replace(seconds=0, drafted=0, saved_pass=False, cached_tokens=0)
            )
        if interrupt and (passes := passes + 1) % 6 == 0 and not sequences[0][0].finished:
            scheduler.abort(0)
            scheduler.add(sequences[0])
    return repr(sorted(outputs.items())), [each.tokens for own in sequences for each in own], saved


PROMPT = [10, 11, 12, 13, 14]
CASES = {
    "sampled": [completion(PROMPT, top_p=0.9, top_k=40)],
    "penalties": [
        completion(PROMPT, replace(NO_END, presence_penalty=1, frequency_penalty=0.5), repetition_penalty=1.3)
    ],
    "logprobs": [completion(PROMPT, fields={"top_logprobs": 3, "echo": True})],
    "lengths": [completion(PROMPT, max_tokens=length) for length in (1, 2, 4, 5, 9, 17, 30)],
    "end of context": [completion(PROMPT * 14, max_tokens=1000)],
    "several": [completion(PROMPT, fields={"n": 3}), completion(PROMPT * 8), completion(PROMPT[:2], temperature=0)],
    "paused": [completion(PROMPT, fields={"time_slice": 0}), completion(PROMPT[:3])],
}


@pytest.mark.usefixtures("cheap_guesses")
class TestExactness:
    @pytest.mark.parametrize("case", CASES)
    def test_a_seeded_reply_is_the_same_with_guesses(self, opened, case):
        plain, texts, _ = run(opened, None, CASES[case])
        guessed, _, saved = run(opened, Speculator(MOST_DRAFTED, Oracle(texts)), CASES[case])
        assert guessed == plain
        assert saved >= 10

    @pytest.mark.parametrize("place", range(10, 16))
    def test_a_reply_ends_in_the_middle_of_right_guesses(self, opened, place):
        letters = replace(NO_END, logit_bias=tuple((token, 50) for token in opened[0].tokenizer.encode("abcdefghijkl")))
        [whole] = run(opened, None, [completion(PROMPT, letters, temperature=3)])[1]
        stop = opened[0].tokenizer.decode(whole[place : place + 3])
        [other] = run(opened, None, [completion(PROMPT)])[1]
        ending = replace(NO_END, stop_token_ids=(other[place],))
        for request in (completion(PROMPT, letters, temperature=3, stop=(stop,)), completion(PROMPT, ending)):
            guessed, [text], saved = run(opened, Speculator(8, Oracle([whole, other], lambda _: False)), [request])
            assert guessed == run(opened, None, [request])[0]
            assert "'stop'" in guessed
            assert saved
            assert len(text) <= place + 3

    def test_an_aborted_sequence_goes_on_from_a_cache_without_the_wrong_guesses(self, opened):
        requests = [completion(PROMPT, max_tokens=80), completion(PROMPT[:2])]
        plain, texts, _ = run(opened, None, requests)
        guessed, _, saved = run(opened, Speculator(MOST_DRAFTED, Oracle(texts)), requests, interrupt=True)
        assert guessed == plain
        assert saved >= 10

    def test_lookup_is_on_by_default_and_each_token_is_still_an_item_of_the_stream(self, tiny_quantized):
        settings = {"temperature": 0, "max_tokens": 120}
        plain = quantui.load(tiny_quantized(), speculation=False).chat("Hi", **settings)
        *earlier, last = quantui.load(tiny_quantized()).stream("Hi", **settings)
        assert (last.tokens, last.text) == (plain.tokens, plain.text)
        assert [len(reply.tokens) for reply in earlier] == list(range(1, len(earlier) + 1))
        assert (plain.drafted_tokens, plain.plain_tokens_per_second) == (0, None)
        assert 0 < last.accepted_tokens <= last.drafted_tokens

    def test_a_draft_model_guesses_from_the_true_text_after_each_error(self, tiny_model, tiny_quantized, monkeypatch):
        monkeypatch.setattr(Lookup, "guesses", lambda self: iter(()))
        prompts, settings = ["Hi", "A longer prompt. " * 20], {"temperature": 0, "max_tokens": 48}
        plain = quantui.load(tiny_model(), speculation=False).chat_many(prompts, **settings)
        for draft, errs in ((tiny_quantized(), True), (tiny_model(), False)):
            model = quantui.load(tiny_model(), draft=draft)
            replies = [*model.chat_many(prompts, **settings), model.chat(prompts[0], **settings)]
            assert [reply.tokens for reply in replies] == [reply.tokens for reply in (*plain, plain[0])]
            assert all(reply.accepted_tokens > 10 for reply in replies)
            assert any(reply.accepted_tokens < reply.drafted_tokens for reply in replies) == errs

    def test_a_drafter_that_fails_is_dropped_and_the_reply_goes_on(self, opened, caplog):
        class Failing(Oracle):
            def guess(self, texts, guessed):
                raise QuantUIError("There is not enough memory.")

        assert run(opened, Speculator(8, Failing([])), CASES["sampled"])[0] == run(opened, None, CASES["sampled"])[0]
        assert caplog.text.count("Drafting failed") == 1


def simulated_gain(text, prompt, cost, drafter=None, drafting=0.0):
    """The speed against plain decoding, on a made-up machine whose pass takes `cost(guesses, number)`."""
    speculator, now, plain = Speculator(MOST_DRAFTED, drafter), 0.0, 0.0

    def slow_guess(texts, guessed):
        nonlocal now
        now += drafting
        return Oracle.guess(drafter, texts, guessed)

    if drafter:
        drafter.guess = slow_guess
    sequence, number = SimpleNamespace(tokens=text[:prompt], reader=SimpleNamespace(certain=list, fitting=len)), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "perf_counter", lambda: now)
        while (done := len(sequence.tokens)) < len(text):
            sequence.room_to_guess = len(text) - done - 1
            guesses = speculator.propose({0: sequence}).get(0, [])
            now, number = now + cost(len(guesses), number), number + 1
            speculator.observe([Step(0, done, [0, *guesses], 1 + len(guesses), len(guesses))])
            right = next((index for index, guess in enumerate(guesses) if guess != text[done + index]), len(guesses))
            sequence.tokens = text[: done + right + 1]
            plain += (right + 1) * cost(0, number)
    return plain / now


def random_tokens(count, vocab):
    return random.Random(0).choices(range(vocab), k=count)


def edited_copy():
    original = random_tokens(300, 200)
    return original + [500 + place if place % 25 == 0 else token for place, token in enumerate(original)]


def test_guesses_are_many_where_they_are_cheap_and_right():
    assert simulated_gain(edited_copy(), 300, lambda guesses, _: 1 + 0.02 * guesses) > 5


def test_guesses_stay_within_the_width_that_is_cheap():
    assert simulated_gain(edited_copy(), 300, lambda guesses, _: 1.1 if 0 < guesses < 5 else 1 + guesses) > 2.5


@pytest.mark.parametrize("slope", [0.2, 1])
def test_guesses_stop_where_they_are_wrong(slope):
    assert simulated_gain(random_tokens(800, 12), 300, lambda guesses, _: 1 + slope * guesses) > 0.97


def test_guesses_stop_where_they_are_dear():
    assert simulated_gain(edited_copy(), 300, lambda guesses, _: 1 + 1.2 * guesses) > 0.9


def test_guesses_come_back_after_a_time_when_they_were_dear():
    def cost(guesses, number):
        return 1 + guesses * (1.5 if number < 100 else 0.05)

    assert simulated_gain(random_tokens(100, 1000) * 30, 100, cost) > 2.5


@pytest.mark.parametrize(("wrong_every", "drafting", "least"), [(10, 0.1, 2), (1, 0.1, 0.96), (10, 1.2, 0.96)])
def test_a_drafter_is_used_only_while_it_pays(wrong_every, drafting, least):
    text = list(range(700))
    drafter = Oracle([text], lambda place: place % wrong_every == 0)
    assert simulated_gain(text, 100, lambda guesses, _: 1 + 0.1 * guesses, drafter, drafting) > least


def guessed(lookup, count):
    return [token for token, _ in islice(lookup.guesses(), count)]


def test_lookup_takes_the_longest_match_and_then_the_latest():
    assert guessed(Lookup([1, 2, 3, 4, 9, 3, 5, 1, 2, 3]), 2) == [4, 9]
    assert guessed(Lookup([3, 4, 9, 3, 5, 1, 3]), 5) == [5, 1, 3, 5, 1]
    assert guessed(Lookup([1, 2, 3]), 1) == guessed(Lookup([1]), 1) == []


@pytest.mark.parametrize(("edit", "then"), [([99], 17), ([99, 98, 16], 17), ([19], 20)])
def test_lookup_resumes_a_copy_after_an_edit(edit, then):
    text = [*range(10, 30), 16, 1, 19, 2]
    lookup = Lookup(text)
    lookup.follow([*text, *range(10, 16), *edit])
    assert guessed(lookup, 2) == [then, then + 1]


def test_a_draft_with_another_vocabulary_is_refused_before_any_weights_are_fetched(tiny_model, model_copy, monkeypatch):
    other = model_copy()
    tokenizer = json.loads((other / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    names = list(vocab)[-40:]
    vocab |= dict(zip(names, [vocab[name] for name in reversed(names)], strict=True))
    (other / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    monkeypatch.setattr(opening, "fetch", lambda *_, **__: pytest.fail("Weights were fetched."))
    with pytest.raises(QuantUIError, match="another vocabulary"):
        quantui.load(tiny_model(), draft=other)


@pytest.mark.usefixtures("cheap_guesses")
def test_a_draft_may_be_padded_otherwise_and_have_a_shorter_context(tiny_model):
    padded, short = tiny_model(vocab_size=320), tiny_model(max_position_embeddings=64)
    for model, draft in ((padded, short), (short, padded)):
        replies = [quantui.load(model, draft=each).chat("Hi", max_tokens=80, seed=0) for each in (None, draft)]
        assert replies[0].tokens == replies[1].tokens
        assert replies[1].drafted_tokens > replies[0].drafted_tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_bits": 4}, "Give 16 or 8"),
        ({"kv_bits": 8, "backend": "torch"}, "Use a 16-bit cache"),
        ({"draft": True, "backend": "torch"}, "Leave the draft model out"),
        ({"draft": True, "speculation": False}, "only with speculation"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny_model, options, message, monkeypatch):
    monkeypatch.setattr(opening, "fetch", lambda *_, **__: pytest.fail("Weights were fetched."))
    with pytest.raises(QuantUIError, match=message):
        quantui.load(tiny_model(), **options | ({"draft": tiny_model()} if "draft" in options else {}))


def test_the_general_path_says_why_it_ran_and_checks_no_guesses(tiny_model):
    reply = quantui.load(tiny_model(), backend="torch").chat("Hi" * 20, temperature=0, max_tokens=20)
    assert "torch backend" in reply.general_path
    assert not reply.drafted_tokens
    assert not quantui.load(tiny_model()).chat("Hi", max_tokens=1).general_path
