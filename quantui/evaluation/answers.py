"""A loaded model's replies to a task's rows, marked. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep, ignore_steps
from quantui.engine.errors import RequestError
from quantui.engine.reply import DEFAULT_BATCH, DEFAULT_MAX_TOKENS, MAX_CONTEXT, Reply
from quantui.engine.request import Request, request_of
from quantui.evaluation.marking import MARKERS, with_calls
from quantui.evaluation.task import TaskRow
from quantui.models.registry import running_spec
from quantui.sources.source import Source, fetch_side_files

if TYPE_CHECKING:
    from quantui.engine.model import Model

# A model's own penalty is not in every copy of it, and would then count as what quantizing cost.
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.0}
_PREPARED_AT_ONCE = 128  # A request that waits already holds its tokens, its pictures and its grammar.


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


def prompt_lengths(
    source: Source,
    rows: Sequence[TaskRow],
    reasoning: bool | str | None = None,
    context: int = MAX_CONTEXT,
    chat_template: str | None = None,
) -> list[int]:
    """In tokens. Refuses a row that this model cannot take, and needs none of its weights."""
    from quantui.engine.processor import Processor
    from quantui.formats.reader import Checkpoint

    fetch_side_files(source)
    context, lengths = min(context, running_spec(source).max_positions), []
    processor = Processor(Checkpoint(source), "", context, chat_template=chat_template)
    for row in rows:
        try:
            lengths.append(processor.process(_request(row, 1, reasoning))[0].prompt_tokens)
        except QuantUIError as error:
            too_long = isinstance(error, RequestError) and error.code == "context_length_exceeded"
            cause = (
                f"It leaves no room for a reply in a context of {context:,} tokens. Shorten it." if too_long else error
            )
            raise QuantUIError(f"{source.name} cannot take {row.place} of the task. {cause}") from error
    return lengths


def context_for(
    source: Source, rows: Sequence[TaskRow], max_tokens: int = DEFAULT_MAX_TOKENS, reasoning: bool | str | None = None
) -> int:
    """What to load the model with."""
    return min(max(prompt_lengths(source, rows, reasoning)) + max_tokens, MAX_CONTEXT)


def _request(row: TaskRow, max_tokens: int, reasoning: bool | str | None) -> Request:
    request = request_of(row.conversation, tools=row.tools, max_tokens=max_tokens, reasoning=reasoning, **GREEDY)
    return replace(request, truncate=False, one_cache=False)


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
    answers = dict[int, Answer]()
    on_step(0, len(rows))
    for first in range(0, len(rows), _PREPARED_AT_ONCE):
        requests = [_request(row, max_tokens, reasoning) for row in rows[first : first + _PREPARED_AT_ONCE]]
        for number, reply in model.replies(requests, batch):
            answers[first + number] = mark(rows[first + number], reply)
            on_step(len(answers), len(rows))
    return [answers[index] for index in range(len(rows))]
