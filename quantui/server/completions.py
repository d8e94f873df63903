"""OpenAI's /v1/completions, and what chat completions share with it."""

import math
from abc import abstractmethod
from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field

from quantui.engine.reply import Candidate, TokenScore
from quantui.engine.request import Accepted, CompletionOutput, Request
from quantui.server.answers import Answer, server_sent, token_name
from quantui.server.bodies import MAX_CHOICES, MAX_TOP_LOGPROBS, NO_LIMIT, GenerationBody, Json, flag, whole
from quantui.server.errors import ApiError

# Without fail_fast, each member of the union would make an error for each of a million items.
_Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Text = Annotated[str, Field(min_length=1)]


class CompletionBody(GenerationBody):
    prompt: _Text | _Tokens | Annotated[list[_Text | _Tokens], Field(min_length=1, fail_fast=True)] = Field(
        description="a string, a list of token ids, or a list of either, and not empty"
    )
    max_tokens: int = Field(16, ge=NO_LIMIT, description="a whole number above 0, 0 with echo, or -1 for no limit")
    logprobs: int | None = whole(None, 0, MAX_TOP_LOGPROBS)
    echo: bool = flag()

    @classmethod
    def _screen(cls, given: Json) -> None:
        super()._screen(given)
        _limit_choices(len(_texts(given.get("prompt"))))

    def request(self) -> Request:
        texts = _texts(self.prompt)
        _limit_choices(len(texts) * self.n)
        if not self._longest and not self.echo:
            raise ApiError(400, "A max_tokens of 0 asks for nothing. Raise it, or set echo.", param="max_tokens")
        return self._request(
            self._longest or 1, texts=texts, top_logprobs=self.logprobs, echo=self.echo, prefill_only=not self._longest
        )


def _texts(prompt: Any) -> tuple[Any, ...]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return tuple(prompt) if several else (prompt,)


def _limit_choices(choices: int) -> None:
    if choices > MAX_CHOICES:
        message = f"The prompts times n come to over {MAX_CHOICES} choices. Split the request."
        raise ApiError(400, message, param="prompt")


class Completion(Answer):
    trailer = "data: [DONE]\n\n"
    _whole_object: str
    _chunk_object: str

    def whole(self, outputs: list[CompletionOutput]) -> Json:
        by_choice = defaultdict[int, list[CompletionOutput]](list)
        for output in outputs:
            by_choice[output.sequence].append(output)
        choices = [self._choice(own, whole=True) for _, own in sorted(by_choice.items())]
        return self._object(self._whole_object, choices) | {"usage": self._usage()} | self._engine()

    def chunks(self, output: CompletionOutput) -> list[Json]:
        if not (output.text or output.scores or output.finish_reason or output.tool_calls or self._reasoning(output)):
            return []
        chunk = self._chunk([self._choice([output], whole=False)])
        if not self.complete:
            return [chunk]
        usage = [self._chunk([]) | {"usage": self._usage()}] if self._body.stream_options.include_usage else []
        return [chunk | self._engine(), *usage]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.for_openai()]

    def frame(self, chunk: Json) -> str:
        return server_sent(chunk)

    def _object(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "created": self._created, "model": self._model, "object": kind, "choices": choices}

    def _chunk(self, choices: list[Json]) -> Json:
        blank = {"usage": None} if self._body.stream_options.include_usage else {}
        return self._object(self._chunk_object, choices) | blank

    def _choice(self, outputs: list[CompletionOutput], whole: bool) -> Json:
        return {
            "index": outputs[0].sequence,
            **self._said(outputs, whole),
            "logprobs": None if self._request.top_logprobs is None else self._logprobs(outputs),
            "finish_reason": outputs[-1].finish_reason,
        }

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    @abstractmethod
    def _said(self, outputs: list[CompletionOutput], whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, outputs: list[CompletionOutput]) -> Json: ...


class TextCompletion(Completion):
    _prefix, _whole_object, _chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, body: GenerationBody, request: Request, accepted: Accepted) -> None:
        super().__init__(model, body, request, accepted)
        self._offsets = defaultdict[int, int](int)

    def _said(self, outputs: list[CompletionOutput], whole: bool) -> Json:
        return {"text": "".join(output.text for output in outputs)}

    def _logprobs(self, outputs: list[CompletionOutput]) -> Json:
        scores = [score for output in outputs for score in output.scores]
        return {
            "tokens": list(map(token_name, scores)),
            "token_logprobs": [None if math.isnan(score.logprob) else score.logprob for score in scores],
            "top_logprobs": [None if math.isnan(score.logprob) else _alternatives(score) for score in scores],
            "text_offset": [offset for output in outputs for offset in self._place(output)],
        }

    def _place(self, output: CompletionOutput) -> list[int]:
        """Where each token starts in its choice's text."""
        offsets, at = [], self._offsets[output.sequence]
        for score in output.scores:
            offsets.append(at)
            # A tokenizer may put a start token or a space before the prompt.
            forms = (form for form in (score.text, score.text.lstrip()) if output.text.startswith(form, at))
            at += len(next(forms, "") if output.echoed else score.text)
        self._offsets[output.sequence] = len(output.text) if output.echoed else at
        return offsets


def _alternatives(score: TokenScore) -> dict[str, float]:
    """The token itself is always among them. Of two that are spelled alike, the likelier stays."""
    named: dict[str, float] = {}
    tokens: list[TokenScore | Candidate] = [*score.top, score]
    for token in tokens:
        named.setdefault(token_name(token), token.logprob)
    return named
