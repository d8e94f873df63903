"""Turns and their answers, filled in by the chat's thread while the page reads them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import Field

from quantui.engine.reply import Reply, Sampling
from quantui.engine.worker import Loading, ModelOptions, WorkerMemory
from quantui.jobs.disagreement import Disagreement

LEAST_TIMED_TOKENS = 16
"""A shorter reply's speed is too rough to compare or keep."""
_NOT_SAVED = Field(exclude=True)

Messages = list[dict[str, Any]]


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
    """All that the model is sent. They follow from the earlier turns."""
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

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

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


@dataclass
class Turn:
    messages: Annotated[Messages, Field(min_length=1)]
    """Any system prompt, then what this turn adds to the conversation."""
    sampling: Sampling
    """As asked for, with a seed. Each reply has the settings that it was drawn with."""
    answers: Annotated[dict[int, Answer], Field(min_length=1)]
    """By side."""
    shortfall: tuple[int, int] | None = None
    """The bytes needed and the bytes free, if the models did not fit together and took turns."""
    crowded: bool = False
    """Whether other work shared the CPU."""
    disagreement: Disagreement | None = None
    retry: "Turn | None" = None
    """The same message answered again, for as long as that cannot take this turn's place."""

    @property
    def prompt(self) -> str:
        return str(self.messages[-1]["content"])

    @property
    def system(self) -> str:
        return str(self.messages[0]["content"]) if self.messages[0]["role"] == "system" else ""

    @property
    def done(self) -> bool:
        return all(answer.done for answer in self.answers.values())

    @property
    def answered(self) -> bool:
        return all(answer.finished for answer in self.answers.values())

    @property
    def same(self) -> bool:
        texts = [answer.text for answer in self.answers.values()]
        return self.answered and len(texts) == 2 and texts[0] == texts[1]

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
        return (judged, judge) if judged.text else None

    @property
    def uncompared(self) -> bool:
        return bool(self.judging and not self.disagreement)

    def address(self, earlier: Sequence["Turn"]) -> None:
        """Give each side its messages, with its own replies to the earlier turns among them."""
        opening = int(self.messages[0]["role"] == "system")
        for side, answer in self.answers.items():
            answer.messages = [*self.messages[:opening], *_history(earlier, side), *self.messages[opening:]]

    def supersedes(self, old: "Turn") -> bool:
        """Whether no text of `old` would be lost without a whole new reply in its place."""
        spoke = [side for side, answer in old.answers.items() if answer.text]
        again = [self.answers[side] for side in spoke if side in self.answers] or self.answers.values()
        return not spoke or all(answer.finished for answer in again)


@dataclass
class ChatRun:
    """Work in the background on some turns."""

    turns: list[Turn]
    stop: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)
    waiting: bool = False
    """Whether another chat or a speed test has the CPU."""


def _history(earlier: Sequence[Turn], side: int) -> Messages:
    """Turns that this side did not answer are left out, since chat templates need the roles to alternate."""
    messages = []
    for turn in earlier:
        if side in turn.answers and (text := turn.answers[side].text):
            messages += [{"role": "user", "content": turn.prompt}, {"role": "assistant", "content": text}]
    return messages
