"""Turns and their answers, filled in by the chat's thread while the page reads them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantui.jobs.chat_worker import ChatModel, Loading, Memory, Messages
from quantui.jobs.disagreement import Disagreement
from quantui.runtime.reply import Reply, Sampling

LEAST_TIMED_TOKENS = 16
"""A shorter reply's speed is too rough to compare or keep."""


@dataclass
class Answer:
    name: str
    """As the user chose it."""
    model: ChatModel
    messages: Messages
    original: bool = False
    """Whether the other side was made from this model."""
    loading: Loading | None = None
    started: bool = False
    reply: Reply | None = None
    memory: Memory | None = None
    error: str = ""
    done: bool = False

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

    @property
    def speed(self) -> float | None:
        return self.reply.tokens_per_second if self.reply and len(self.reply.tokens) >= LEAST_TIMED_TOKENS else None


@dataclass
class Turn:
    sampling: Sampling
    answers: dict[int, Answer]
    """By side."""
    shortfall: tuple[int, int] | None = None
    """The bytes needed and the bytes free, if the models did not fit together and took turns."""
    crowded: bool = False
    """Whether a job shared the CPU."""
    disagreement: Disagreement | None = None

    @property
    def prompt(self) -> str:
        return next(iter(self.answers.values())).messages[-1]["content"]

    @property
    def done(self) -> bool:
        return all(answer.done for answer in self.answers.values())

    @property
    def answered(self) -> bool:
        return all(answer.reply and answer.reply.finish_reason for answer in self.answers.values())

    @property
    def same(self) -> bool:
        texts = [answer.text for answer in self.answers.values()]
        return self.answered and len(texts) == 2 and texts[0] == texts[1]

    @property
    def judging(self) -> tuple[Answer, Answer] | None:
        """The answer to colour, then the side that judges it: its original, or else the right one."""
        if len(self.answers) != 2 or any(answer.error for answer in self.answers.values()):
            return None
        judged, judge = sorted(self.answers.values(), key=lambda answer: answer.original)
        return (judged, judge) if judged.text else None


@dataclass
class Run:
    """Work in the background on some turns."""

    turns: list[Turn]
    stop: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)
    waiting: bool = False
    """Whether another chat or a speed test has the CPU."""


def history(earlier: Sequence[Turn], side: int) -> Messages:
    """Turns that this side did not answer are left out, since chat templates need the roles to alternate."""
    messages = []
    for turn in earlier:
        if side in turn.answers and (text := turn.answers[side].text):
            messages += [{"role": "user", "content": turn.prompt}, {"role": "assistant", "content": text}]
    return messages
