"""A loaded model's replies to a task's rows, marked. Importing this loads no torch."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantui.core.progress import OnStep, ignore_steps
from quantui.engine.reply import DEFAULT_BATCH, DEFAULT_MAX_TOKENS, Reply
from quantui.evaluation.marking import MARKERS, with_calls
from quantui.evaluation.task import TaskRow

if TYPE_CHECKING:
    from quantui.engine.model import Model

# A model's own penalty is not in every copy of it, and would then count as what quantizing cost.
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.0}
_BATCHES_PER_STEP = 4


@dataclass(frozen=True)
class Answer:
    text: str
    """Without the reasoning. Each tool call follows on a line of its own."""
    passed: bool
    cut_off: bool
    """By the token limit. It is marked as it stands."""


def mark(row: TaskRow, reply: Reply) -> Answer:
    text, cut_off = with_calls(reply.text, reply.tool_calls), reply.finish_reason == "length"
    # A reply that never got past its reasoning has not chosen to call no tool.
    passed = bool(text or not cut_off) and MARKERS[row.match].passes(row.expected, reply.text, reply.tool_calls)
    return Answer(text, passed, cut_off)


def answer_rows(
    model: "Model",
    rows: Sequence[TaskRow],
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    reasoning: bool | str | None = None,
    batch: int = DEFAULT_BATCH,
    on_step: OnStep = ignore_steps,
) -> list[Answer]:
    """One for each row, in order. Decoding is greedy, so a row's answer does not depend on the others."""
    by_tools, answers = defaultdict[str, list[int]](list), dict[int, Answer]()
    for index, row in enumerate(rows):
        by_tools[json.dumps(row.tools)].append(index)
    on_step(0, len(rows))
    for group in by_tools.values():
        for first in range(0, len(group), batch * _BATCHES_PER_STEP):
            some = group[first : first + batch * _BATCHES_PER_STEP]
            settings = {"max_tokens": max_tokens, "reasoning": reasoning, "tools": rows[some[0]].tools, **GREEDY}
            replies = model.chat_many([rows[index].conversation for index in some], batch=batch, **settings)
            answers |= {index: mark(rows[index], reply) for index, reply in zip(some, replies, strict=True)}
            on_step(len(answers), len(rows))
    return [answers[index] for index in range(len(rows))]
