"""The objects that OpenAI's API answers with, whole or in chunks."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from quantui.engine.reply import Candidate, TokenScore
from quantui.engine.request import Accepted, CompletionOutput, Request

Json = dict[str, Any]


def model_object(name: str, created: float) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "quantui"}


class Completion(ABC):
    """One request's response. Its outputs go either to `chunks` as they come, or all to `whole`."""

    _prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: str, request: Request, accepted: Accepted) -> None:
        self._request, self._accepted = request, accepted
        self._drafted = self._right = 0
        self._header = {"id": f"{self._prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._endings: dict[int, CompletionOutput] = {}

    @property
    def complete(self) -> bool:
        return len(self._endings) == self._request.sequences

    def note(self, output: CompletionOutput) -> None:
        self._drafted += output.drafted
        self._right += output.saved_pass
        if output.finish_reason:
            self._endings[output.sequence] = output

    def whole(self, outputs: list[CompletionOutput]) -> Json:
        by_choice = defaultdict[int, list[CompletionOutput]](list)
        for output in outputs:
            by_choice[output.sequence].append(output)
        choices = [self._choice(own, whole=True) for _, own in sorted(by_choice.items())]
        return (
            self._header | {"object": self._whole_object, "choices": choices, "usage": self._usage()} | self._engine()
        )

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, output: CompletionOutput) -> list[Json]:
        says_something = output.text or output.scores or output.finish_reason
        closing = self._engine() if self.complete else {}
        return [self._chunk([self._choice([output], whole=False)]) | closing] if says_something else []

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._header | {"object": self._chunk_object, "choices": choices}

    def _choice(self, outputs: list[CompletionOutput], whole: bool) -> Json:
        return {
            "index": outputs[0].sequence,
            **self._text("".join(output.text for output in outputs), whole),
            "logprobs": None if self._request.top_logprobs is None else self._logprobs(outputs),
            "finish_reason": outputs[-1].finish_reason,
        }

    def _engine(self) -> Json:
        """Not among OpenAI's fields. Its clients pass over it."""
        ran: Json = {"backend": self._accepted.backend, "general_path": self._accepted.general_path}
        return {"engine": ran | {"drafted_tokens": self._drafted, "accepted_tokens": self._right}}

    def _usage(self) -> Json:
        completion = sum(output.completion_tokens for output in self._endings.values())
        cached = sum(output.cached_tokens for index, output in self._endings.items() if index % self._request.n == 0)
        return {
            "prompt_tokens": self._accepted.prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": self._accepted.prompt_tokens + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    @abstractmethod
    def _text(self, text: str, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, outputs: list[CompletionOutput]) -> Json: ...


class ChatCompletion(Completion):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | opening]) for index in range(self._request.sequences)]

    def _text(self, text: str, whole: bool) -> Json:
        if whole:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, outputs: list[CompletionOutput]) -> Json:
        def entry(token: TokenScore | Candidate) -> Json:
            return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.raw)}

        scores = (score for output in outputs for score in output.scores)
        content = [entry(score) | {"top_logprobs": list(map(entry, score.top))} for score in scores]
        return {"content": content, "refusal": None}


class TextCompletion(Completion):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: Request, accepted: Accepted) -> None:
        super().__init__(model, request, accepted)
        self._offsets = defaultdict[int, int](int)

    def _text(self, text: str, whole: bool) -> Json:
        return {"text": text}

    def _logprobs(self, outputs: list[CompletionOutput]) -> Json:
        scores = [score for output in outputs for score in output.scores]
        return {
            "tokens": list(map(_name, scores)),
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


def _name(token: TokenScore | Candidate) -> str:
    return token.raw.decode(errors="backslashreplace")


def _alternatives(score: TokenScore) -> dict[str, float]:
    """The token itself is always among them. Of two that are spelled alike, the likelier stays."""
    named: dict[str, float] = {}
    tokens: list[TokenScore | Candidate] = [*score.top, score]
    for token in tokens:
        named.setdefault(_name(token), token.logprob)
    return named
