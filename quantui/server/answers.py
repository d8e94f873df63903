"""The objects that OpenAI's API answers with, whole or in chunks."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from quantui.engine.reply import Candidate, TokenScore
from quantui.server.orders import ApiError, Order, Piece

Json = dict[str, Any]
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_object(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def model_object(name: str, created: float) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "quantui"}


class Answer(ABC):
    """One request's response. Its pieces go either to `chunks` as they come, or all to `whole`."""

    _prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: str, order: Order, prompt_tokens: int) -> None:
        self._order, self._prompt_tokens = order, prompt_tokens
        self._header = {"id": f"{self._prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._endings: dict[int, Piece] = {}

    @property
    def complete(self) -> bool:
        return len(self._endings) == self._order.choices

    def note(self, piece: Piece) -> None:
        if piece.finish_reason:
            self._endings[piece.choice] = piece

    def whole(self, pieces: list[Piece]) -> Json:
        by_choice = defaultdict[int, list[Piece]](list)
        for piece in pieces:
            by_choice[piece.choice].append(piece)
        choices = [self._choice(own, whole=True) for _, own in sorted(by_choice.items())]
        return self._header | {"object": self._whole_object, "choices": choices, "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        says_something = piece.text or piece.scores or piece.finish_reason
        return [self._chunk([self._choice([piece], whole=False)])] if says_something else []

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._header | {"object": self._chunk_object, "choices": choices}

    def _choice(self, pieces: list[Piece], whole: bool) -> Json:
        return {
            "index": pieces[0].choice,
            **self._text("".join(piece.text for piece in pieces), whole),
            "logprobs": None if self._order.top_logprobs is None else self._logprobs(pieces),
            "finish_reason": pieces[-1].finish_reason,
        }

    def _usage(self) -> Json:
        completion = sum(piece.completion_tokens for piece in self._endings.values())
        cached = sum(piece.cached_tokens for index, piece in self._endings.items() if index % self._order.n == 0)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": self._prompt_tokens + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    @abstractmethod
    def _text(self, text: str, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: list[Piece]) -> Json: ...


class ChatAnswer(Answer):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | opening]) for index in range(self._order.choices)]

    def _text(self, text: str, whole: bool) -> Json:
        if whole:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        def entry(token: TokenScore | Candidate) -> Json:
            return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.raw)}

        scores = (score for piece in pieces for score in piece.scores)
        content = [entry(score) | {"top_logprobs": list(map(entry, score.top))} for score in scores]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, order: Order, prompt_tokens: int) -> None:
        super().__init__(model, order, prompt_tokens)
        self._offsets = defaultdict[int, int](int)

    def _text(self, text: str, whole: bool) -> Json:
        return {"text": text}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        scores = [score for piece in pieces for score in piece.scores]
        return {
            "tokens": list(map(_name, scores)),
            "token_logprobs": [None if math.isnan(score.logprob) else score.logprob for score in scores],
            "top_logprobs": [None if math.isnan(score.logprob) else _alternatives(score) for score in scores],
            "text_offset": [offset for piece in pieces for offset in self._place(piece)],
        }

    def _place(self, piece: Piece) -> list[int]:
        """Where each token starts in its choice's text."""
        offsets, at = [], self._offsets[piece.choice]
        for score in piece.scores:
            offsets.append(at)
            # A tokenizer may put a start token or a space before the prompt.
            forms = (form for form in (score.text, score.text.lstrip()) if piece.text.startswith(form, at))
            at += len(next(forms, "") if piece.echoed else score.text)
        self._offsets[piece.choice] = len(piece.text) if piece.echoed else at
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
