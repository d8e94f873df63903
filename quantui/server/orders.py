"""What passes between the web process and a model's worker."""

from dataclasses import dataclass
from typing import NamedTuple

from quantui.engine.reply import DEFAULT_CONTEXT, FinishReason, Sampling, Steering, TokenScore
from quantui.sources.chat_template import Chat

MAX_RUNNING = 16
"""Choices that share a decoder pass."""
MAX_WAITING = 32


class ApiError(Exception):
    """Becomes a response in OpenAI's shape. The message names the cause, then the remedy."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, code, param)
        self.status, self.message, self.code, self.param = status, message, code, param


@dataclass(frozen=True)
class ModelOptions:
    model: str
    backend: str = "auto"
    context: int = DEFAULT_CONTEXT
    threads: int | None = None
    revision: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class Order:
    """One request: `n` choices for each prompt, numbered in that order."""

    chat: Chat | None = None
    reasoning_effort: str | None = None
    texts: tuple[str | list[int], ...] = ()
    """Prompts to continue as they are, if there is no chat."""
    n: int = 1
    sampling: Sampling
    steering: Steering | None = None
    top_logprobs: int | None = None
    """None asks for no log-probabilities at all."""
    echo: bool = False
    echo_only: bool = False

    @property
    def choices(self) -> int:
        return self.n * (len(self.texts) or 1)


class Loading(NamedTuple):
    done: int
    total: int


class Loaded(NamedTuple):
    backend: str
    context: int
    slots: int


class Accepted(NamedTuple):
    prompt_tokens: int


class Piece(NamedTuple):
    """More of one choice. Its last piece has a finish reason, and the counts."""

    choice: int
    text: str
    scores: list[TokenScore]
    echoed: bool = False
    finish_reason: FinishReason | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0


Event = Accepted | Piece | ApiError
"""An order gets `Accepted` and then pieces. An error, at any point, is its last event."""
