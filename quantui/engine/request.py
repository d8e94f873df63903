"""A request to the scheduler, and the events that answer it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from quantui.core.errors import QuantUIError, require_range
from quantui.engine.constraint import Constraint, constraint_of
from quantui.engine.reply import (
    CHAT_DEFAULTS,
    MAX_CONTEXT,
    ExtraSampling,
    FinishReason,
    Messages,
    Reply,
    Sampling,
    TokenScore,
    ToolCall,
    ToolCallDelta,
)
from quantui.engine.tools import ToolUse, tool_use
from quantui.sources.chat_template import Chat


@dataclass(frozen=True, kw_only=True)
class Request:
    """`n` sequences for each prompt, numbered in that order."""

    chat: Chat | None = None
    """Its messages are in OpenAI's shape, with `tool_calls`, `reasoning_content` and the role `tool`."""
    tool_use: ToolUse | None = None
    constraint: Constraint | None = None
    """On the answer. Reasoning before it is free, and with tools the model may call one instead."""
    reasoning: bool | None = None
    """Whether the model reasons before it answers, if it can. None leaves that to its template."""
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    """The tokens after which reasoning is brought to an end."""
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
    def reasoning_off(self) -> bool:
        return self.reasoning is False or self.reasoning_effort == "none"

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


def request_of(
    messages: Messages,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: bool = True,
    json_schema: object = None,
    regex: object = None,
    grammar: object = None,
    reasoning: bool | str | None = None,
    reasoning_budget: int | None = None,
    stop: Any = None,
    **sampling: Any,
) -> Request:
    """From the settings of `Model.stream`, which this checks."""
    if not isinstance(reasoning, bool | str | None):
        raise QuantUIError(f'reasoning cannot be {reasoning!r:.80}. Give True, False, or a level such as "high".')
    if reasoning_budget is not None:
        require_range("reasoning budget", reasoning_budget, 0, MAX_CONTEXT)
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    return chat_request(
        messages,
        Sampling(stop=stops, **sampling),
        chat_template_kwargs,
        tool_use=tool_use(tools, tool_choice, parallel_tool_calls),
        constraint=constraint_of(json_schema, regex, grammar),
        reasoning=reasoning if isinstance(reasoning, bool) else None,
        reasoning_effort=reasoning if isinstance(reasoning, str) else None,
        reasoning_budget=reasoning_budget,
    )


def review_request(
    messages: Messages, tokens: Sequence[int], max_tokens: int | None, keywords: Mapping[str, Any] | None = None
) -> Request:
    """Scores a reply that was drawn with `max_tokens`, which decides how the chat was truncated."""
    sampling = Sampling(max_tokens=max_tokens or None)
    return chat_request(messages, sampling, keywords, continuation=tokens, echo=True, prefill_only=True, top_logprobs=1)


class Accepted(NamedTuple):
    backend: str
    prompt_tokens: int
    sampling: Sampling
    """With the defaults filled in."""
    notice: str
    general_path: str = ""
    context: int = 0
    """The most tokens that its prompt and reply may total."""


class CompletionOutput(NamedTuple):
    """More of one sequence. Its last output has a finish reason."""

    sequence: int
    text: str
    """Of the answer alone."""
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
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    reasoning_tokens: int = 0
    """Of its `completion_tokens`."""
    stop_string: str | None = None
    """The one that ended it."""


class Paused(NamedTuple):
    """Its time slice is used up."""


Event = Accepted | CompletionOutput | Paused | Exception
"""A request gets `Accepted` and then outputs. An error, at any point, is its last event."""


class ReplyBuilder:
    """Adds up the outputs of one sequence."""

    def __init__(self, accepted: Accepted) -> None:
        self._accepted, self._text, self._tokens = accepted, "", list[int]()
        self._reasoning, self._calls = "", list[ToolCall]()
        self._first_seconds: float | None = None
        self.passes = defaultdict[int, list[float]](list)
        """The seconds of each after the first token, by how many guesses it checked."""
        self.decoded = self._drafted = self._accepted_guesses = 0
        self._decode_seconds = self._plain_seconds = 0.0

    def add(self, output: CompletionOutput) -> Reply:
        self._text += output.text
        self._reasoning += output.reasoning
        add_tool_calls(self._calls, output.tool_calls)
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
            reasoning=self._reasoning,
            reasoning_delta=output.reasoning,
            tool_calls=list(self._calls),
            **{name: value for name, value in self._accepted._asdict().items() if name != "context"},
        )


def add_tool_calls(calls: list[ToolCall], deltas: Sequence[ToolCallDelta]) -> None:
    for delta in deltas:
        if delta.number == len(calls):
            calls.append(ToolCall(delta.id, delta.name, ""))
        calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + delta.arguments)
