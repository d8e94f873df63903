"""The thread that loads a run's models and has them answer, or judge each other's answers."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.engine.reply import CHAT_DEFAULTS, TokenScore
from quantui.jobs.caller import Caller
from quantui.jobs.chat_worker import ChatWorker, Loading
from quantui.jobs.chat_workers import ChatWorkers
from quantui.jobs.conversation import Answer, Run, Turn
from quantui.jobs.disagreement import Disagreement, mark_tokens
from quantui.jobs.listings import Speed
from quantui.jobs.results import find_result, note_result
from quantui.jobs.sharing import Cpu, Stopped

_SETTLE_SECONDS = 0.01  # A model's threads spin for a moment after its slice, and would slow the other's.


@dataclass
class Play:
    run: Run
    caller: Caller
    cpu: Cpu
    workers: ChatWorkers
    _shared_defaults: dict[str, Any] = field(default_factory=dict)
    """The original's, by which its result samples too."""

    def prepare(self) -> None:
        sides = self._groups()[0]
        with self._floor():
            self._start_loading(self.run.turns[0], sides)

    def answer(self) -> None:
        turns = self.run.turns
        for sides in self._groups():
            for turn in turns:
                with self._floor():
                    self._answer_together(turn, sides)
        for answer in turns[-1].answers.values():
            if not turns[-1].crowded:
                self._keep_speed(answer)

    def compare(self) -> None:
        scores: dict[int, list[TokenScore]] = {}
        # Model by model, so that each loads once where they do not fit together.
        reviews = [(turn, answer) for turn in self.run.turns for answer in turn.answers.values()]
        reviews.sort(key=lambda review: (not self._in_memory(review[1]), repr(review[1].model)))
        for turn, answer in reviews:
            assert turn.judging
            judged, judge = turn.judging
            assert judged.reply
            assert judged.reply.sampling.max_tokens
            try:
                with self._floor():
                    worker = self.workers.get(answer.model, self.caller)
                    self.workers.make_room([worker], worker.needs(self.run.stop))
                    list(worker.load(self.run.stop))
                    reply = judged.messages, judged.reply.tokens, judged.reply.sampling.max_tokens
                    scores[id(answer)] = worker.review(*reply, self.run.stop)
                if id(judged) in scores and id(judge) in scores:
                    turn.disagreement = Disagreement(mark_tokens(judged.text, scores[id(judged)], scores[id(judge)]))
            except QuantUIError as error:
                turn.disagreement = Disagreement(error=str(error))

    def _groups(self) -> list[list[int]]:
        """The sides that can be in memory together. Where they cannot, the one that is there goes first."""
        answers = self.run.turns[0].answers
        with self._floor():
            models = [answer.model for answer in answers.values()]
            self.workers.unload(self.caller.owner, lambda model: model not in models)
            needs = {worker: worker.needs(self.run.stop) for worker in self._sized(self.run.turns[0], answers).values()}
            needed, free = sum(needs.values()), self.workers.free_bytes()
        if len(needs) < 2 or needed <= free or all(worker.in_memory for worker in needs):
            return [list(answers)]
        for answer in answers.values():
            answer.loading = None
        for turn in self.run.turns:
            turn.shortfall = needed, free
        return [[side] for side in sorted(answers, key=lambda side: not self._in_memory(answers[side]))]

    def _answer_together(self, turn: Turn, sides: list[int]) -> None:
        """The sides take slices of time in turn, so that both replies grow at once and each is timed alone."""
        stop, workers = self.run.stop, self._loaded(turn, sides)
        sampling = turn.sampling.filled(self._shared_defaults)
        watch = self.cpu.watch([worker.pid for worker in workers.values()])
        turn.crowded |= self.cpu.crowded
        while pending := [side for side in workers if not turn.answers[side].done]:
            shared = workers[pending[0]] is workers[pending[-1]]  # One worker holds one reply at a time.
            for side in pending[:1] if shared else pending:
                if stop.is_set():
                    raise Stopped
                answer, worker = turn.answers[side], workers[side]
                with _failing([answer]):
                    answer.started = True
                    reply = worker.go_on(stop) if answer.reply else worker.begin(answer.messages, sampling, stop)
                    answer.reply, answer.memory, answer.done = reply, worker.memory, bool(reply.finish_reason)
                time.sleep(_SETTLE_SECONDS * (not shared))
        turn.crowded |= all(worker.alive for worker in workers.values()) and watch.crowded

    def _loaded(self, turn: Turn, sides: list[int]) -> dict[int, ChatWorker]:
        workers = self._start_loading(turn, sides)
        try:
            for side, worker in workers.items():
                with self._failing_side(side):
                    for loading in worker.load(self.run.stop):
                        turn.answers[side].loading = loading
                turn.answers[side].loading = None
        except Stopped:
            for worker in workers.values():
                if not worker.loaded:
                    worker.unload()
            raise
        return workers

    def _start_loading(self, turn: Turn, sides: list[int]) -> dict[int, ChatWorker]:
        workers = self._sized(turn, sides)
        distinct = set(workers.values())
        self.workers.make_room(distinct, sum(worker.needs(self.run.stop) for worker in distinct))
        for worker in distinct:
            worker.start_loading()
        return workers

    def _sized(self, turn: Turn, sides: Iterable[int]) -> dict[int, ChatWorker]:
        """A worker that knows its needs, for each of these sides that has not failed."""
        workers = {}
        for side in [side for side in sides if not turn.answers[side].done]:
            with self._failing_side(side):
                workers[side] = self.workers.get(turn.answers[side].model, self.caller)
                turn.answers[side].loading = None if workers[side].loaded else Loading()
        for side, worker in workers.items():
            with self._failing_side(side):
                facts, answer = worker.facts(self.run.stop), turn.answers[side]
                answer.quantized = facts.quantized
                if answer.original:
                    self._shared_defaults = {**CHAT_DEFAULTS, **facts.sampling}
        return {side: worker for side, worker in workers.items() if not turn.answers[side].done}

    def _failing_side(self, side: int) -> AbstractContextManager[None]:
        """A model that cannot load for one prompt is not tried for the rest."""
        return _failing(turn.answers[side] for turn in self.run.turns)

    @contextmanager
    def _floor(self) -> Iterator[None]:
        self.run.waiting = self.cpu.timed.busy
        with self.cpu.timed.turn(self.run.stop):
            self.run.waiting = False
            yield

    def _in_memory(self, answer: Answer) -> bool:
        return self.workers.holds(answer.model, self.caller.owner)

    def _keep_speed(self, answer: Answer) -> None:
        """For the list of models, until a speed test gives a better figure."""
        result = find_result(answer.name, self.caller.owner) if answer.model.backend == "auto" else None
        if result and answer.reply and answer.speed and not result.listing.speed:
            with suppress(QuantUIError):
                note_result(result.name, result.owner, speed=Speed(answer.speed, answer.reply.backend))


@contextmanager
def _failing(answers: Iterable[Answer]) -> Iterator[None]:
    try:
        yield
    except QuantUIError as error:
        for answer in answers:
            if not answer.done:
                answer.error, answer.done = str(error), True
