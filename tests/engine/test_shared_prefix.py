"""A prefix that requests share is computed once, and no reply changes for it."""

import numpy as np
import pytest

from quantui.engine.opening import Running, open_model
from quantui.engine.reply import CHAT_DEFAULTS, ExtraSampling, Sampling
from quantui.engine.request import Request
from quantui.engine.scheduler import Scheduler
from quantui.engine.sequence import sequences_of
from quantui.sources.chat_template import Chat
from quantui.sources.source import inspect_source
from tests.formats.gguf_family_cases import CASES

SYSTEM = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 700)))
QUESTIONS = [letter * 40 for letter in "ABCD"]


class Engine:
    def __init__(self, folder, backend="auto"):
        self.processor, self.decoder, self._speculator = open_model(inspect_source(folder), Running(backend, 4096, 1))
        self.scheduler, self.computed = Scheduler(self.decoder, 4, self._speculator), 0
        forward = self.decoder.forward

        def counting(steps):
            for step in steps:  # With any tokens that the decoder must work out again.
                self.computed += len(step.tokens) + step.position - self.decoder.reusable(step.slot, step.position)
            return forward(steps)

        self.decoder.forward = counting

    def submit(self, number, question, **fields):
        chat = Chat([{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}])
        settings = {"sampling": Sampling(max_tokens=6, seed=1), "extra": ExtraSampling(ignore_eos=True)}
        request = Request(chat=chat, defaults=CHAT_DEFAULTS, top_logprobs=0, **settings, **fields)
        self.scheduler.add(sequences_of(self.processor, number, request)[1])

    def finish(self):
        """Each sequence's tokens, with their log-probabilities."""
        scores = {}
        while self.scheduler.busy:
            for number, output in self.scheduler.step():
                scores.setdefault((number, output.sequence), []).extend((s.token, s.logprob) for s in output.scores)
        return scores

    def alone(self, questions):
        scores = {}
        for number, question in enumerate(questions):
            self.scheduler.release_caches()
            self.submit(number, question)
            scores |= self.finish()
        self.scheduler.release_caches()
        self.computed = 0
        return scores


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen3_5", "lfm2"])
def engine(request, tiny_model):
    """Plain keys and values, a sliding window, and two kinds of recurrent state."""
    case = CASES[request.param]
    return Engine(tiny_model(case.model_type, **case.settings))


@pytest.mark.parametrize("together", [True, False])
def test_a_system_prompt_is_computed_once(engine, together):
    expected, found = engine.alone(QUESTIONS), {}
    for number, question in enumerate(QUESTIONS):
        engine.submit(number, question)
        found |= {} if together else engine.finish()
    assert found | engine.finish() == expected
    assert len(SYSTEM) < engine.computed < len(SYSTEM) + 120 * len(QUESTIONS) < 2 * len(SYSTEM)


def test_it_is_copied_from_a_reply_that_is_under_way(engine):
    expected = engine.alone(QUESTIONS[:2])[1, 0]
    engine.submit(0, QUESTIONS[0])
    while not engine.scheduler.step():
        pass
    engine.submit(1, QUESTIONS[1])
    assert engine.finish()[1, 0] == expected
    assert engine.computed < len(SYSTEM) + 240


def test_several_choices_read_their_prompt_once(engine):
    expected = engine.alone(QUESTIONS[:1])[0, 0]
    engine.submit(0, QUESTIONS[0], n=4)
    assert engine.finish()[0, 0] == expected
    assert engine.computed < len(SYSTEM) + 240


def test_those_that_wait_go_on_when_the_one_that_they_wait_for_is_aborted(engine):
    expected = engine.alone(QUESTIONS[:3])
    for number in range(3):
        engine.submit(number, QUESTIONS[number])
    engine.scheduler.step()
    engine.scheduler.abort(0)
    assert engine.finish() == {key: scores for key, scores in expected.items() if key != (0, 0)}
    assert engine.computed < len(SYSTEM) + 360


def test_the_general_path_shares_it_too(tiny_model):
    engine = Engine(tiny_model(), "torch")
    expected = engine.alone(QUESTIONS)
    for number, question in enumerate(QUESTIONS):
        engine.submit(number, question)
    found = engine.finish()
    assert engine.computed < len(SYSTEM) + 120 * len(QUESTIONS)
    np.testing.assert_allclose([found[key] for key in expected], [*expected.values()], atol=1e-3)
