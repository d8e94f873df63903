"""The thread that loads a run's models and has them answer, or judge each other's answers."""

import queue
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.reply import CHAT_DEFAULTS, DEFAULT_CONTEXT, Reply, TokenScore
from quantui.engine.request import (
    Accepted,
    CompletionOutput,
    Event,
    Paused,
    ReplyBuilder,
    Request,
    chat_request,
    review_request,
)
from quantui.engine.worker import Client, ModelOptions, ModelWorker
from quantui.jobs.caller import Caller
from quantui.jobs.chat_pictures import resolved
from quantui.jobs.conversation import LEAST_TIMED_TOKENS, Answer, ChatRun, Turn
from quantui.jobs.disagreement import Disagreement, mark_tokens
from quantui.jobs.listings import Speed
from quantui.jobs.preflight import admit_source
from quantui.jobs.results import ListedModel, find_result, list_models, note_result
from quantui.jobs.sharing import CpuSharing, Stopped

_SLICE_SECONDS = 0.15
_SETTLE_SECONDS = 0.01  # A model's threads spin for a moment after its slice, and would slow the other's.
_POLL_SECONDS = 0.1
_STOP_GRACE_SECONDS = 2.0
_MEMORY_REMEDY = "Close other programs, lower Longest conversation in Chat settings, or set one side to No model."


def chat_client(owner: str) -> Client:
    return Client("chat", owner, loads_at_once=False, memory_remedy=_MEMORY_REMEDY)


class ChatRunner:
    def __init__(self, run: ChatRun, caller: Caller, cpu: CpuSharing) -> None:
        self._run, self._caller, self._cpu, self._pool = run, caller, cpu, cpu.pool
        self._client = replace(chat_client(caller.owner), token=caller.hub_token)
        self._in_use, self._workers = ExitStack(), dict[ModelOptions, ModelWorker]()
        self._defaults = {**CHAT_DEFAULTS, "max_tokens": run.reply_tokens}
        self._shared_defaults: dict[str, Any] = {}
        """The original's, by which its result samples too."""

    def prepare(self) -> None:
        sides = self._groups()[0]
        with self._exclusively():
            self._start_loading(self._run.turns[0], sides)

    def answer(self) -> None:
        turns = self._run.turns
        for sides in self._groups():
            for turn in turns:
                with self._exclusively():
                    self._answer_together(turn, sides)
        for answer in turns[-1].answers.values():
            if not turns[-1].crowded:
                self._keep_speed(answer)

    def compare(self) -> None:
        scores: dict[int, list[TokenScore]] = {}
        # Model by model, so that each loads once where they do not fit together.
        reviews = [(turn, answer) for turn in self._run.turns for answer in turn.answers.values()]
        reviews.sort(key=lambda review: (not self._in_memory(review[1]), repr(review[1].model)))
        for turn, answer in reviews:
            assert turn.judging
            judged, judge = turn.judging
            assert judged.reply
            try:
                with self._exclusively():
                    # Scoring makes no guesses, and the draft model may be gone.
                    alone = replace(answer, model=replace(answer.model, draft=None))
                    worker = self._worker(answer if self._in_memory(answer) else alone)
                    self._wait(worker.facts)
                    self._pool.load([worker])
                    self._wait(worker.loaded)
                    *_, scored = self._events(answer, worker, self._review(turn, judged))
                assert isinstance(scored, CompletionOutput)
                scores[id(answer)] = scored.scores
                if id(judged) in scores and id(judge) in scores:
                    turn.disagreement = Disagreement(mark_tokens(judged.reply, scores[id(judged)], scores[id(judge)]))
            except QuantUIError as error:
                turn.disagreement = Disagreement(error=str(error))

    def _review(self, turn: Turn, judged: Answer) -> Request:
        """With the prompt that the reply was drawn from, which its tools and its context helped to make."""
        assert judged.reply
        messages = resolved(judged.messages, self._run.pictures)
        request = review_request(messages, judged.reply.tokens, judged.reply.sampling.max_tokens)
        context = judged.context or judged.model.context or DEFAULT_CONTEXT  # Older files lack the first.
        return replace(request, context=context, **turn.steering.request_fields)

    def _question(self, turn: Turn, answer: Answer) -> Request:
        messages, sampling = resolved(answer.messages, self._run.pictures), turn.sampling.filled(self._shared_defaults)
        timing: dict[str, Any] = {"time_slice": _SLICE_SECONDS, "plain_tokens": LEAST_TIMED_TOKENS}
        request = chat_request(messages, sampling, context=answer.context, **timing, **turn.steering.request_fields)
        return replace(request, defaults=self._defaults)

    def _groups(self) -> list[list[int]]:
        """The sides that can be in memory together. Where they cannot, the one that is there goes first."""
        answers = self._run.turns[0].answers
        with self._exclusively():
            chosen = [*(answer.model.options for answer in answers.values()), *self._run.resting]
            self._pool.unload(self._client, lambda options: options not in chosen)
            workers = set(self._sized(self._run.turns[0], answers).values())
            needed, free = sum(each.facts.result().needed_bytes for each in workers), self._pool.free_bytes(workers)
        if len(workers) < 2 or needed <= free or all(worker.in_memory for worker in workers):
            return [list(answers)]
        for answer in answers.values():
            answer.loading = None
        for turn in self._run.turns:
            turn.shortfall = needed, free
        return [[side] for side in sorted(answers, key=lambda side: not self._in_memory(answers[side]))]

    def _answer_together(self, turn: Turn, sides: list[int]) -> None:
        """The sides take slices of time in turn, so that both replies grow at once and each is timed alone."""
        workers = self._start_loading(turn, sides)
        for side, worker in workers.items():
            with self._failing_side(side):
                self._wait(worker.loaded, turn.answers[side])
            turn.answers[side].loading = None
        workers = {side: worker for side, worker in workers.items() if not turn.answers[side].done}
        affordable, slices = self._pool.affordable_context(set(workers.values())), {}
        for side, worker in workers.items():
            with _failing([answer := turn.answers[side]]):
                wanted = affordable if answer.model.context == AUTO_CONTEXT else answer.model.context
                answer.context = min(wanted, worker.loaded.result().context)
                events = self._events(answer, worker, self._question(turn, answer))
                slices[side] = replies_by_slice(self._in_use.enter_context(closing(events)))
        watch = self._cpu.watch([worker.pid for worker in workers.values()])
        turn.crowded |= self._cpu.crowded
        while pending := [side for side in workers if not turn.answers[side].done]:
            shared = workers[pending[0]] is workers[pending[-1]]  # A worker may have only one slot.
            for side in pending[:1] if shared else pending:
                if self._run.stop.is_set():
                    raise Stopped
                answer = turn.answers[side]
                with _failing([answer]):
                    answer.started = True
                    if reply := next(slices[side]):
                        answer.reply, answer.memory = reply, workers[side].memory
                        answer.done = answer.finished
                time.sleep(_SETTLE_SECONDS * (not shared))
        turn.crowded |= not any(worker.ended.is_set() for worker in workers.values()) and watch.crowded

    def _events(self, answer: Answer, worker: ModelWorker, request: Request) -> Generator[Event, None, None]:
        """Up to the end of its one sequence. After a pause, it resumes when the next is asked for."""
        events = queue.SimpleQueue[Event]()
        with worker.submit(request, events.put) as resume:
            while True:
                stopped = self._run.stop.is_set()
                try:
                    event = events.get(timeout=_STOP_GRACE_SECONDS if stopped else _POLL_SECONDS)
                except queue.Empty:
                    if not stopped:
                        continue
                    # Nothing else ends a forward pass.
                    self._pool.unload(self._client, lambda options: options == answer.model.options)
                    raise Stopped from None
                if isinstance(event, Exception):
                    raise event
                yield event
                if isinstance(event, Paused):
                    resume()
                elif isinstance(event, CompletionOutput) and event.finish_reason:
                    return

    def _start_loading(self, turn: Turn, sides: list[int]) -> dict[int, ModelWorker]:
        workers = self._sized(turn, sides)
        with _failing(each.answers[side] for each in self._run.turns for side in workers):
            self._pool.load(set(workers.values()))
            return workers
        return {}

    def _sized(self, turn: Turn, sides: Iterable[int]) -> dict[int, ModelWorker]:
        """A worker that knows its needs, for each of these sides that has not failed."""
        workers = {}
        for side in [side for side in sides if not turn.answers[side].done]:
            with self._failing_side(side):
                workers[side] = worker = self._worker(turn.answers[side])
                turn.answers[side].loading = None if worker.loaded.done() else worker.progress
        for side, worker in workers.items():
            with self._failing_side(side):
                self._wait(worker.facts)
                facts, answer = worker.facts.result(), turn.answers[side]
                answer.quantized = facts.quantized
                if answer.original:
                    self._shared_defaults = {**self._defaults, **facts.sampling}
        return {side: worker for side, worker in workers.items() if not turn.answers[side].done}

    def _worker(self, answer: Answer) -> ModelWorker:
        model = answer.model
        result = self._result(answer)
        client = replace(
            self._client, inspect=partial(admit_source, limits=None if model.listed else self._caller.limits)
        )
        use = self._pool.use(model.options, client, result.listing.weights if result else "")
        self._workers[model.options] = worker = self._in_use.enter_context(use)
        return worker

    def _result(self, answer: Answer) -> ListedModel | None:
        """Named from the list, or by its folder."""
        if not answer.model.listed:
            return None
        owner, folder = self._caller.owner, answer.model.model
        named = find_result(answer.name, owner)
        return named or next((each for each in list_models(owner) if str(each.path) == folder), None)

    def _wait(self, future: Future[Any], shown_on: Answer | None = None) -> None:
        """Raises what the worker failed with. Stop unloads the models that are still loading."""
        while not future.done():
            if self._run.stop.is_set():
                loading = [options for options, worker in self._workers.items() if not worker.loaded.done()]
                self._pool.unload(self._client, loading.__contains__)
                raise Stopped
            if shown_on:
                shown_on.loading = self._workers[shown_on.model.options].progress
            wait([future], _POLL_SECONDS)
        future.result()

    def _failing_side(self, side: int) -> AbstractContextManager[None]:
        """A model that cannot load for one prompt is not tried for the rest."""
        return _failing(turn.answers[side] for turn in self._run.turns)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Meanwhile no other chat or speed test computes, and the workers that it takes stay loaded."""
        self._run.waiting = self._cpu.timed.busy
        with self._cpu.timed.hold(self._run.stop), self._in_use:
            self._run.waiting = False
            yield

    def _in_memory(self, answer: Answer) -> bool:
        return self._pool.in_memory(answer.model.options, self._caller.owner)

    def _keep_speed(self, answer: Answer) -> None:
        """For the list of models, until a speed test gives a better figure."""
        result = self._result(answer) if answer.model.backend == "auto" and answer.model.kv_bits == 16 else None
        if result and answer.reply and answer.speed and not result.listing.speed:
            with suppress(QuantUIError):
                note_result(result.name, result.owner, speed=Speed(answer.speed, answer.reply.backend))


def replies_by_slice(events: Iterator[Event]) -> Iterator[Reply | None]:
    """The reply after each time slice, with the speeds of its median passes, which a brief stall does not move."""
    accepted, reply = next(events), None
    assert isinstance(accepted, Accepted)
    builder = ReplyBuilder(accepted)
    for event in events:
        if isinstance(event, CompletionOutput):
            reply = builder.add(event)
        if isinstance(event, Paused) or (reply and reply.finish_reason):
            yield reply and _steadied(reply, builder)


def _steadied(reply: Reply, builder: ReplyBuilder) -> Reply:
    if not builder.decoded:
        return reply
    seconds = sum(len(alike) * median(alike) for alike in builder.passes.values())
    plain = reply.plain_tokens_per_second and 1 / median(builder.passes[0])
    return replace(reply, tokens_per_second=builder.decoded / seconds, plain_tokens_per_second=plain)


@contextmanager
def _failing(answers: Iterable[Answer]) -> Iterator[None]:
    try:
        yield
    except QuantUIError as error:
        for answer in answers:
            if not answer.done:
                answer.error, answer.done = str(error), True
