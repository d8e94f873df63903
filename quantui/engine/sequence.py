"""One prompt and its completion: which tokens it needs run, and what it makes of their logits."""

import math
from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter

import numpy as np

from quantui.backends.decoder import Logits, Row, Step
from quantui.engine.detokenizer import Detokenizer, StopStrings
from quantui.engine.errors import blaming
from quantui.engine.logits_processors import LogitsProcessors
from quantui.engine.logprobs import PromptScorer, score_token
from quantui.engine.parsing.guide import Allowed
from quantui.engine.parsing.reader import Grammars, ReplyReader, Rules
from quantui.engine.processor import Processor, Prompt
from quantui.engine.reply import ExtraSampling, FinishReason, Sampling
from quantui.engine.request import Accepted, CompletionOutput, Paused, Request
from quantui.engine.sampler import Sampler, penalized
from quantui.models.picture_tokens import pass_end, plain

_MOST_SCORED = 64  # Prompt tokens in a pass, when each needs a whole row of logits.
_RESCORED = 32


class Sequence:
    def __init__(
        self,
        processor: Processor,
        request_id: int,
        request: Request,
        index: int,
        given: Prompt,
        sampling: Sampling,
        reader: ReplyReader,
    ) -> None:
        prompt, self.opening, self.reader = given.tokens, given.opening, reader
        self.request_id, self.request, self._index, self._processor = request_id, request, index, processor
        self.tokens = [*prompt, *request.continuation]
        self._prompt_tokens, self._history = len(self.tokens), plain(self.tokens)
        self.computed = self._cached = 0
        """How many of its tokens are in its slot's KV cache."""
        self.finished = self.paused = False
        self._held: list[CompletionOutput] = []
        self._token_seconds, self._slice_seconds = given.seconds, 0.0
        self._scorer: PromptScorer | None = None
        if request.echo and request.top_logprobs is not None:
            first = len(prompt) if request.continuation else 0
            self._scorer = PromptScorer(processor, self._history[:], first, request.top_logprobs)

        extra, config = request.extra or ExtraSampling(), processor.config
        if extra.min_tokens is not None:
            config = config.model_copy(update={"min_new_tokens": extra.min_tokens})
        if sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + index % request.n) % 2**64)
        self._limit = min(sampling.max_tokens or processor.context, processor.context - len(prompt))
        self._ends = {*extra.stop_token_ids, *(() if extra.ignore_eos else processor.end_tokens)}
        ends = [token for token in self._ends if token < processor.vocab]
        self._sampler = Sampler(sampling, LogitsProcessors(config, ends, len(prompt), self._limit))
        continues = request.chat is None or request.chat.continue_final_message or request.constraint is not None
        self._detokenizer = Detokenizer(processor.tokenizer, continues=continues)
        self._stops = StopStrings([*sampling.stop, *filter(None, config.stop_strings)], processor.special)

    @property
    def prefill_tokens(self) -> int:
        """Those that have yet to go through the model; 0 once it decodes."""
        left = len(self.tokens) - self.computed
        return 0 if left == 1 and len(self.tokens) > self._prompt_tokens else left

    @property
    def first_needed(self) -> int:
        """The first position whose logits it still needs."""
        return self._scorer.position if self._scorer else len(self.tokens) - 1

    @property
    def room_to_guess(self) -> int:
        """How many guesses a step could use, once it decodes."""
        completed = len(self.tokens) - self._prompt_tokens
        return 0 if completed < self.request.plain_tokens else self._limit - completed - 1

    def reuse(self, cached: int) -> None:
        """Its slot already holds this many of its tokens, none of them past `first_needed`."""
        self.computed = self._cached = cached

    def decoding_step(self, slot: int, guesses: list[int]) -> Step:
        return Step(slot, self.computed, [self.tokens[-1], *guesses], 1 + len(guesses), len(guesses))

    def step(self, slot: int, budget: int) -> Step:
        end, needed = min(len(self.tokens), self.computed + budget), max(self.first_needed, self.computed)
        # The logits of a whole long prompt would not fit in memory, so one that is echoed goes in chunks regardless.
        if self._processor.spans_rope_change(len(self.tokens)) and not (self._scorer and self.request.texts):
            end = len(self.tokens)
        elif self._scorer:
            end = min(end, needed + _MOST_SCORED)
        end = pass_end(self.tokens, self.computed, end)
        return Step(slot, self.computed, self.tokens[self.computed : end], max(0, end - needed))

    def update(self, step: Step, rows: list[Row], started: float) -> list[CompletionOutput | Paused]:
        """What there is to report, now that its step has run in the pass that began at `started`."""
        self.computed += len(step.tokens) - step.drafted
        if self._scorer:
            self._scorer.add(rows)
        prefilled, drawn = self.computed == len(self.tokens), list[CompletionOutput]()
        if prefilled and self.request.echo and self.computed == self._prompt_tokens:
            self._held.append(self._echo())
        if prefilled and not self.finished:
            drawn = self._draw_while_guessed(step.tokens[len(step.tokens) - step.drafted :], rows[-1 - step.drafted :])
        seconds = perf_counter() - started
        self._token_seconds += seconds
        self._slice_seconds += seconds
        if drawn:
            self._held += drawn[0]._replace(seconds=self._token_seconds, drafted=step.drafted), *drawn[1:]
            self._token_seconds = 0
        self.paused = self._slice_seconds > self.request.time_slice and not self.finished
        # Reporting each token would wake the client, whose work would then be timed as the model's.
        if not (self.paused or self.finished or math.isinf(self.request.time_slice)):
            return []
        outputs, self._held, self._slice_seconds = self._held, [], 0
        return [*outputs, Paused()] if self.paused else [*outputs]

    def _echo(self) -> CompletionOutput:
        text = self.request.texts[self._index // self.request.n] if self.request.texts else ""
        if not isinstance(text, str):
            text = Detokenizer(self._processor.tokenizer, special=True).add(text, last=True)
        scores, self._scorer = self._scorer.scores if self._scorer else [], None
        self.finished = self.request.prefill_only
        ending: FinishReason | None = "length" if self.finished else None
        return CompletionOutput(
            self._index, text, scores, echoed=True, finish_reason=ending, cached_tokens=self._cached
        )

    def _draw_while_guessed(self, guesses: Iterable[int], rows: list[Row]) -> list[CompletionOutput]:
        """The row after a right guess is the one that the next pass would have given, so the draws are the same."""
        drawn = [self._draw(rows[0])]
        for guess, row in zip(guesses, rows[1:], strict=True):
            if self.finished or drawn[-1].token != guess:
                break
            self.computed += 1
            drawn.append(self._draw(row)._replace(saved_pass=True))
        return drawn

    def _draw(self, row: Row) -> CompletionOutput:
        request, reader = self.request, self.reader
        allowed = reader.allowed()
        logits = row.logits if allowed is None else _exact_where_allowed(row, allowed)
        if request.extra:
            logits = penalized(logits, request.extra, self.tokens[self._prompt_tokens :])
        token = self._sampler.draw(logits, self._history, allowed)
        new = [] if token in self._ends or (reader.guided and token in self._processor.end_tokens) else [token]
        self.tokens += new
        self._history += new
        completed = len(self.tokens) - self._prompt_tokens
        last, written = not new or completed == self._limit, new if new and reader.take(token) else []
        token_text = self._detokenizer.add(written, last)
        parts = reader.read(token if written else None, token_text, last)
        if (complete := reader.finished) and not last:
            parts = parts.plus(reader.read(None, self._detokenizer.add([], last=True), last=True))
        text = self._stops.release(parts.text, token, last or complete or bool(parts.tool_calls))
        ending: FinishReason | None = "stop" if self._stops.met or complete or not new else "length" if last else None
        cut = self._stops.met or (token in self._ends and token not in self._processor.end_tokens)
        ending = "tool_calls" if ending == "stop" and reader.called and (complete or not cut) else ending
        self.finished, scores = ending is not None, []
        # Scorers count a completion's tokens from its end, so the end token has its place there.
        if request.top_logprobs is not None and (new or request.texts):
            scores.append(score_token(self._processor, row, token, token_text, request.top_logprobs))
        return CompletionOutput(
            self._index,
            text,
            scores,
            token=token if new else None,
            finish_reason=ending,
            completion_tokens=completed,
            cached_tokens=self._cached,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            reasoning_tokens=reader.reasoning_tokens,
            stop_string=self._stops.met,
        )


def _exact_where_allowed(row: Row, allowed: Allowed) -> Logits:
    """A rounded head has rescored the likeliest tokens, and a grammar may have ruled all those out."""
    if allowed[row.logits.argmax()]:
        return row.logits
    logits, tokens = row.logits.copy(), np.flatnonzero(allowed)
    if len(tokens) > _RESCORED:
        tokens = tokens[np.argpartition(logits[tokens], -_RESCORED)[-_RESCORED:]]
    logits[tokens] = row.exact(tokens.tolist())
    return logits


def sequences_of(processor: Processor, request_id: int, request: Request) -> tuple[Accepted, list[Sequence]]:
    """Refuses the whole request if any of it cannot run."""
    processor = processor.within(request.context)
    accepted, prompts = processor.process(request)
    form, budget = processor.reply_format, 0 if request.reasoning_off else request.reasoning_budget
    rules = Rules(prompts[0].phase, request.tool_use, request.constraint, budget)
    with blaming("tools" if request.tool_use and not request.constraint else "response_format"):
        grammars = Grammars(form, rules)
    numbered = enumerate(prompt for prompt in map(processor.with_picture_tokens, prompts) for _ in range(request.n))
    return accepted, [
        Sequence(processor, request_id, request, *each, accepted.sampling, ReplyReader(form, rules, grammars))
        for each in numbered
    ]
