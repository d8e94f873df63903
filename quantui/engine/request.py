"""A request to the scheduler, and the events that answer it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantui.core.errors import QuantUIError
from quantui.engine.reply import (
    CHAT_DEFAULTS,
    MAX_CONTEXT,
    ExtraSampling,
    FinishReason,
    Messages,
    Reply,
    Sampling,
    TokenScore,
)
from quantui.sources.chat_template import Chat


@dataclass(frozen=True, kw_only=True)
class Request:
    """`n` sequences for each prompt, numbered in that order."""

    chat: Chat | None = None
    reasoning_effort: str | None = None
    truncate: bool = False
    """Whether a chat that is too long loses its earliest turns. If not, it is refused."""
    texts: tuple[str | list[int], ...] = ()
    """Prompts to continue as they are, if there is no chat."""
    n: int = 1
    context: int = MAX_CONTEXT
    """For a client that shares a model which was loaded with a longer one."""
    sampling: Sampling
    defaults: Mapping[str, Any]
    """For the settings that neither `sampling` nor the model gives."""
    extra: ExtraSampling | None = None
    top_logprobs: int | None = None
    """None asks for no log-probabilities at all."""
    echo: bool = False
    """Whether the first output is the prompt."""
    prefill_only: bool = False
    continuation: Sequence[int] = ()
    """Tokens that follow the prompt, and are echoed in its place."""
    one_cache: bool = False
    """Whether it overwrites the KV cache of the last such request, so that a chat takes the memory of one context."""
    time_slice: float = math.inf
    """Seconds of work after which it pauses until it is resumed. Its outputs come together at each pause."""
    plain_tokens: int = 0
    """So many of a reply's first tokens are decoded with no guesses, which times the model itself."""

    @property
    def sequences(self) -> int:
        return self.n * (len(self.texts) or 1)


def chat_request(
    messages: Messages, sampling: Sampling, keywords: Mapping[str, Any] | None = None, **fields: Any
) -> Request:
    """As the chat tab, the CLI and Python ask."""
    if keywords is not None and not isinstance(keywords, Mapping):
        raise QuantUIError(
            f"chat_template_kwargs cannot be {keywords!r:.80}. Give the template's variables by their names."
        )
    chat = Chat(
        [{"role": "user", "content": messages}] if isinstance(messages, str) else messages, None, keywords or {}
    )
    return Request(chat=chat, sampling=sampling, defaults=CHAT_DEFAULTS, truncate=True, one_cache=True, **fields)


def review_request(
    messages: Messages, tokens: Sequence[int], max_tokens: int | None, keywords: Mapping[str, Any] | None = None
) -> Request:
    """Scores a reply that was drawn with `max_tokens`, which decides how the chat was truncated."""
    sampling = Sampling(max_tokens=max_tokens or None)
    return chat_request(messages, sampling, keywords, continuation=tokens, echo=True, prefill_only=True, top_logprobs=1)


class RequestError(QuantUIError):
    """The model cannot take this request. `param` and `code` are in OpenAI's terms."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class Accepted(NamedTuple):
    backend: str
    prompt_tokens: int
    sampling: Sampling
    """With the defaults filled in."""
    notice: str
    general_path: str = ""


class CompletionOutput(NamedTuple):
    """More of one sequence. Its last output has a finish reason."""

    sequence: int
    text: str
    scores: list[TokenScore]
    echoed: bool = False
    token: int | None = None
    """The one drawn, unless it is an end token."""
    seconds: float = 0
    """Of the passes that led to it."""
    finish_reason: FinishReason | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0
    drafted: int = 0
    """The guesses that its pass checked, if it is that pass's first output."""
    saved_pass: bool = False
    """Whether it follows a right guess. The time of the pass is then its first output's."""


class Paused(NamedTuple):
    """Its time slice is used up."""


Event = Accepted | CompletionOutput | Paused | Exception
"""A request gets `Accepted` and then outputs. An error, at any point, is its last event."""


class ReplyBuilder:
    """Adds up the outputs of one sequence."""

    def __init__(self, accepted: Accepted) -> None:
        self._accepted, self._text, self._tokens = accepted, "", list[int]()
        self._first_seconds: float | None = None
        self.passes = defaultdict[int, list[float]](list)
        """The seconds of each after the first token, by how many guesses it checked."""
        self.decoded = self._drafted = self._accepted_guesses = 0
        self._decode_seconds = self._plain_seconds = 0.0

    def add(self, output: CompletionOutput) -> Reply:
        self._text += output.text
        self._tokens += [] if output.token is None else [output.token]
        if self._first_seconds is None:
            self._first_seconds = output.seconds
        else:
            self.decoded += 1
            self._decode_seconds += output.seconds
            self._plain_seconds += 0 if output.drafted else output.seconds
            self._drafted += output.drafted
            self._accepted_guesses += output.saved_pass
            if not output.saved_pass:
                self.passes[output.drafted].append(output.seconds)
        plain = len(self.passes.get(0, ()))
        return Reply(
            text=self._text,
            delta=output.text,
            tokens=list(self._tokens),
            finish_reason=output.finish_reason,
            tokens_per_second=self.decoded / self._decode_seconds if self.decoded else 1 / output.seconds,
            plain_tokens_per_second=plain / self._plain_seconds if plain and self._drafted else None,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted_guesses,
            time_to_first_token=self._first_seconds,
            **self._accepted._asdict(),
        )
