"""What a chat asks for and what it gets back. Free of torch, so that front ends can import it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from quantui.core.errors import QuantUIError, require_range

DEFAULT_CONTEXT = 4096
DEFAULT_MAX_TOKENS = 512
DEFAULT_BATCH = 8
MAX_CONTEXT = 1 << 24
MAX_BATCH = 128
KV_BITS = (16, 8)
"""The widths of a KV cache. The first is the default."""
MAX_STOPS, MAX_STOP_CHARACTERS = 32, 1000

Messages = str | list[dict[str, Any]]
FinishReason = Literal["stop", "length", "tool_calls"]

CHAT_DEFAULTS: Mapping[str, Any] = {
    "max_tokens": DEFAULT_MAX_TOKENS,
    "temperature": 0.7,
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""For the settings that neither the caller nor the model gives."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a reply is drawn. A setting left out is the model's own. Making one checks the settings."""

    max_tokens: int | None = None
    temperature: float | None = None
    """0 always takes the likeliest token."""
    top_p: float | None = None
    top_k: int | None = None
    """0 sets no limit."""
    min_p: float | None = None
    """Leaves out tokens that are less than this share as likely as the likeliest."""
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    """The reply ends before the first of these."""

    def __post_init__(self) -> None:
        if not isinstance(self.stop, tuple) or len(self.stop) > MAX_STOPS or not all(map(_is_stop, self.stop)):
            raise QuantUIError(
                f"The stop strings cannot be {self.stop!r:.200}. "
                f"Give up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS:,} characters."
            )
        for name, value, lowest, highest in (
            ("maximum number of tokens", self.max_tokens, 1, MAX_CONTEXT),
            ("top-k", self.top_k, 0, 2**31 - 1),
            ("seed", self.seed, 0, 2**64 - 1),
        ):
            if value is not None:
                require_range(name, value, lowest, highest)
        _require_number("min-p", self.min_p, "from 0 to 1", lambda value: 0 <= value <= 1)
        _require_number("temperature", self.temperature, "from 0 to 100", lambda value: 0 <= value <= 100)
        _require_number("top-p", self.top_p, "above 0 and at most 1", lambda value: 0 < value <= 1)
        _require_number(
            "repetition penalty", self.repetition_penalty, "from 0.01 to 100", lambda value: 0.01 <= value <= 100
        )

    def filled(self, defaults: Mapping[str, Any]) -> Self:
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


def describe_decoder(backend: str, general_path: str) -> str:
    if general_path:
        return f"the {backend} backend, by the general path through transformers. {general_path}"
    return f"the {backend} backend, by the native decoder."


def check_kv_bits(bits: object) -> None:
    if not isinstance(bits, int) or bits not in KV_BITS:
        raise QuantUIError(f"The KV cache cannot have {bits!r:.80} bits. Give 16 or 8.")


def check_drafting(speculation: bool, draft: object) -> None:
    if draft is not None and not speculation:
        raise QuantUIError("A draft model works only with speculation. Turn that on, or leave the draft model out.")


def _is_stop(stop: object) -> bool:
    return isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS


def _require_number(name: str, value: object, wanted: str, allowed: Callable[[float], bool]) -> None:
    if value is not None and not (isinstance(value, int | float) and allowed(value)):
        raise QuantUIError(f"The {name} cannot be {value!r}. Give a number {wanted}.")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, once the call is complete."""

    def as_dict(self) -> dict[str, Any]:
        """As an assistant's message holds it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class ToolCallDelta(NamedTuple):
    """More of a reply's call. Calls come one after another, and the first part of each has its id and name."""

    number: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply so far. Only the last one of a stream has a `finish_reason`."""

    text: str
    """The answer, without its reasoning or its tool calls."""
    delta: str
    """What `text` gained since the previous `Reply`."""
    tokens: list[int]
    """Without the token that ended the reply."""
    finish_reason: FinishReason | None
    backend: str
    tokens_per_second: float
    """Over the tokens after the first, once there are any."""
    time_to_first_token: float
    prompt_tokens: int
    notice: str = ""
    """Something the user should know, such as that early turns were left out."""
    sampling: Sampling = Sampling()
    """The settings that it was drawn with, the model's own filled in."""
    general_path: str | None = None
    """Why transformers' code ran the model, or an empty string if QuantUI's own decoder did. None if unknown."""
    drafted_tokens: int = 0
    """Guesses that were checked."""
    accepted_tokens: int = 0
    """Those that were right, and each saved a pass."""
    plain_tokens_per_second: float | None = None
    """Over the passes that checked no guess, if others did. Unlike `tokens_per_second`, the text does not sway it."""
    reasoning: str = ""
    reasoning_delta: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn of the conversation."""
        apart = {"reasoning_content": self.reasoning, "tool_calls": [call.as_dict() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in apart.items() if value}


@dataclass(frozen=True, kw_only=True)
class ExtraSampling:
    """What only a request to the API may ask for."""

    presence_penalty: float = 0
    """Taken once from each token that the reply already has."""
    frequency_penalty: float = 0
    """Taken for each time that it has it."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    """The model's own end tokens do not end the reply."""
    min_tokens: int | None = None
    """No end token is drawn before the reply has this many."""


class Candidate(NamedTuple):
    token: int
    raw: bytes
    """A token may hold only part of a character."""
    logprob: float

    @property
    def text(self) -> str:
        return self.raw.decode(errors="backslashreplace")


class TokenScore(NamedTuple):
    """A token under the model's own distribution, before any sampling setting."""

    token: int
    raw: bytes
    text: str
    """What it adds to the text: nothing while a character is incomplete."""
    logprob: float
    top: tuple[Candidate, ...]
    """The likeliest tokens in its place, best first."""
