"""Turns and their answers, filled in by the chat's thread while the page reads them."""

import secrets
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.engine.reply import DEFAULT_MAX_TOKENS, Reply, Sampling, ToolCall
from quantui.engine.worker import Loading, ModelOptions, WorkerMemory
from quantui.jobs.chat_history import Messages, followed_by
from quantui.jobs.chat_steering import Steering
from quantui.jobs.disagreement import Disagreement

LEAST_TIMED_TOKENS = 16
"""A shorter reply's speed is too rough to compare or keep."""
SIDE_NAMES = ("left", "right")
_NOT_SAVED = Field(exclude=True)


@dataclass(frozen=True)
class ChatModel(ModelOptions):
    listed: bool = False
    """Whether `model` is the folder of one of the caller's results, which needs no admitting."""

    @property
    def options(self) -> ModelOptions:
        return ModelOptions(**{each.name: getattr(self, each.name) for each in fields(ModelOptions)})


@dataclass
class Answer:
    name: str
    """As the user chose it."""
    model: ChatModel
    messages: Annotated[Messages, _NOT_SAVED] = field(default_factory=list)
    """All that the model is sent. They follow from the earlier turns. A picture stands there as its digest."""
    original: bool = False
    """Whether the other side was made from this model."""
    quantized: bool = False
    loading: Annotated[Loading | None, _NOT_SAVED] = None
    started: bool = False
    reply: Reply | None = None
    memory: WorkerMemory | None = None
    error: str = ""
    done: bool = False
    interrupted: bool = False
    """Whether the app ended before it was done."""
    context: int = 0
    """The most tokens that its messages and its reply could total, or 0 if that is not known."""

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

    @property
    def reasoning(self) -> str:
        return self.reply.reasoning if self.reply else ""

    @property
    def calls(self) -> list[ToolCall]:
        return self.reply.tool_calls if self.reply else []

    @property
    def wrote(self) -> bool:
        return bool(self.text or self.reasoning or self.calls)

    @property
    def tokens(self) -> int:
        return len(self.reply.tokens) if self.reply else 0

    @property
    def used(self) -> int:
        """Of its context."""
        return self.reply.prompt_tokens + self.tokens if self.reply else 0

    @property
    def finished(self) -> bool:
        return bool(self.reply and self.reply.finish_reason)

    @property
    def speed(self) -> float | None:
        """To compare or keep, so without what guesses gained: that depends on the text."""
        if not self.reply or len(self.reply.tokens) < LEAST_TIMED_TOKENS:
            return None
        return self.reply.plain_tokens_per_second or self.reply.tokens_per_second

    @property
    def cut(self) -> str:
        """Why the reply ends before the model ended it, unless an error says so."""
        if self.reply and self.reply.finish_reason:
            return "reached the length limit" if self.reply.finish_reason == "length" else ""
        if self.error or not self.done:
            return ""
        return "cut off when the app ended" if self.interrupted else "stopped"


class SharedCall(NamedTuple):
    call: ToolCall
    places: dict[int, int]
    """By each side that made it, its place among that side's calls."""


@dataclass
class Turn:
    """A message or the results of tool calls, and each side's answer."""

    messages: Messages
    """Any system prompt, then what this turn adds to the conversation, unless that is `results`."""
    sampling: Sampling
    """As asked for, with a seed. Each reply has the settings that it was drawn with."""
    answers: Annotated[dict[int, Answer], Field(min_length=1)]
    """By side."""
    shortfall: tuple[int, int] | None = None
    """The bytes needed and the bytes free, if the models did not fit together and took turns."""
    crowded: bool = False
    """Whether other work shared the CPU."""
    disagreement: Disagreement | None = None
    steering: Steering = field(default_factory=Steering)
    pictures: list[str] = field(default_factory=list)
    """The digests of those that came with the message."""
    results: dict[int, list[str]] = field(default_factory=dict)
    """By side, one for each call that it made in the turn before."""
    versions: "list[list[Turn]]" = field(default_factory=list)
    """The other ways in which the conversation has gone on from here, oldest first."""
    version: Annotated[int, Field(ge=0)] = 0
    """How many of those are older than this one."""
    id: str = field(default_factory=lambda: secrets.token_hex(6), compare=False)

    @property
    def prompt(self) -> str:
        return "" if self.results else str(self.messages[-1]["content"])

    @property
    def system(self) -> str:
        return "".join(str(message["content"]) for message in self._opening)

    @property
    def done(self) -> bool:
        return all(answer.done for answer in self.answers.values())

    @property
    def answered(self) -> bool:
        return all(answer.finished for answer in self.answers.values())

    @property
    def same(self) -> bool:
        said = [(each.text, [(call.name, call.arguments) for call in each.calls]) for each in self.answers.values()]
        return self.answered and len(said) == 2 and said[0] == said[1]

    @property
    def calls(self) -> list[SharedCall]:
        """Those that can be given results. One that both sides made needs only one."""
        shared: dict[tuple[str, str, int], SharedCall] = {}
        for side, answer in self.answers.items():
            made = Counter[tuple[str, str]]()
            whole = answer.reply and answer.reply.finish_reason == "tool_calls"
            for place, call in enumerate(answer.calls if whole else ()):
                made[same := (call.name, call.arguments)] += 1
                shared.setdefault((*same, made[same]), SharedCall(call, {})).places[side] = place
        return list(shared.values())

    def results_by_side(self, results: Sequence[str]) -> dict[int, list[str]]:
        """From one for each of its `calls`."""
        if not results or len(results) != len(self.calls):
            raise QuantUIError("Those results are not for this reply's calls. Give one for each call.")
        by_side: dict[int, list[str]] = {}
        for shared, result in zip(self.calls, results, strict=True):
            for side, place in shared.places.items():
                by_side.setdefault(side, [""] * len(self.answers[side].calls))[place] = result
        return by_side

    def result_of(self, shared: SharedCall) -> str:
        """That this turn gave to a call of the turn before."""
        side, place = next(iter(shared.places.items()))
        return "".join(self.results.get(side, [])[place : place + 1])

    @property
    def used(self) -> list[Sampling]:
        """The settings that the replies were drawn with: one item if the sides sampled alike."""
        return list(dict.fromkeys(answer.reply.sampling for answer in self.answers.values() if answer.reply))

    @property
    def judging(self) -> tuple[Answer, Answer] | None:
        """The answer to colour, then the side that judges it: its original, a float model, or else the right one."""
        if len(self.answers) != 2 or any(answer.error for answer in self.answers.values()):
            return None
        judged, judge = sorted(self.answers.values(), key=lambda answer: (answer.original, not answer.quantized))
        return (judged, judge) if judged.wrote else None

    @property
    def uncompared(self) -> bool:
        return bool(self.judging and not self.disagreement)

    def address(self, earlier: Sequence["Turn"]) -> None:
        """Give each side its messages, with its own replies to the earlier turns among them."""
        for side, answer in self.answers.items():
            answer.messages = [*self._opening, *_history([*earlier, self], side)]

    def asked(self, side: int, calls: Sequence[Mapping[str, Any]]) -> Messages:
        """What it adds to a side's messages, whose latest made these `calls`."""
        if self.results:
            return [
                {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
                for call, result in zip(calls, self.results.get(side, ()), strict=False)
            ]
        if self.pictures:
            text = [{"type": "text", "text": self.prompt}] if self.prompt else []
            return [{"role": "user", "content": [*({"type": "image", "image": each} for each in self.pictures), *text]}]
        return self.messages[len(self._opening) :]

    @property
    def _opening(self) -> Messages:
        return [message for message in self.messages[:1] if message["role"] == "system"]


@dataclass
class ChatRun:
    """Work in the background on some turns."""

    turns: list[Turn]
    stop: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)
    waiting: bool = False
    """Whether another chat or a speed test has the CPU."""
    pictures: Mapping[str, Picture] = field(default_factory=dict)
    """By digest."""
    reply_tokens: int = DEFAULT_MAX_TOKENS
    """Unless the user or the model gives a length."""
    resting: Sequence[ModelOptions] = ()
    """Models that sit these turns out, and stay loaded for the next."""


def _history(turns: Sequence[Turn], side: int) -> Messages:
    """Up to the asking of the last turn."""
    messages: Messages = []
    for turn in turns:
        asked = turn.asked(side, messages[-1].get("tool_calls", ()) if messages else ())
        messages = messages + asked if turn.results else followed_by(messages, asked)
        if turn is not turns[-1] and side in turn.answers and (reply := turn.answers[side].reply):
            messages.append(reply.message)
    return messages
