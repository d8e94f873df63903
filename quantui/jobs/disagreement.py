"""How far one model disagrees with each token of another's reply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantui.core.errors import QuantUIError
from quantui.engine.reply import Reply, TokenScore

# A ratio, since sampling draws unlikely tokens from any model: a model never disagrees with itself.
LEVELS = (1.25, 2, 5)
"""How many times less likely the judge must find a token, for each level above 0."""


@dataclass(frozen=True)
class Mark:
    text: str
    chance: float
    """What the model that wrote it gave it."""
    judge_chance: float
    level: int
    choice: str | None
    """The judge's likeliest token, if that is neither this one nor the writer's likeliest."""
    choice_chance: float


@dataclass(frozen=True)
class Disagreement:
    marks: tuple[Mark, ...] = ()
    error: str = ""


def mark_tokens(reply: Reply, own: Sequence[TokenScore], judged: Sequence[TokenScore]) -> tuple[Mark, ...]:
    """Reasoning and tool calls are marked as the model wrote them, with their tags."""
    if [score.text for score in own] != [score.text for score in judged]:
        raise QuantUIError("These models split text into different tokens, so neither can judge the other's.")
    raw, written = bool(reply.reasoning or reply.tool_calls), "".join(score.text for score in own)
    # A stop string may have cut the text short of its tokens.
    left = math.inf if raw or reply.text not in written else written.index(reply.text) + len(reply.text)
    marks = []
    for ours, theirs in zip(own, judged, strict=True):
        if left <= 0:
            break
        best = theirs.top[0]
        differs = best.token not in (ours.token, ours.top[0].token)
        marks.append(
            Mark(
                text=ours.text[: int(min(left, len(ours.text)))] or (_tag(ours) if raw else ""),
                chance=math.exp(ours.logprob),
                judge_chance=math.exp(theirs.logprob),
                level=sum(ours.logprob - theirs.logprob > math.log(ratio) for ratio in LEVELS),
                choice=best.text if differs else None,
                choice_chance=math.exp(best.logprob),
            )
        )
        left -= len(ours.text)
    return tuple(marks)


def _tag(score: TokenScore) -> str:
    """A special token adds no text. Nor does part of a character, which the next token completes."""
    return score.raw.decode() if score.raw.isascii() else ""
