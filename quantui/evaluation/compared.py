"""What comparing models found. Free of torch."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from quantui.core.front_end import remedy
from quantui.evaluation.answers import Answer
from quantui.evaluation.significance import Interval, Paired, verdict, wilson_interval

ORIGINAL = "the original"
TIMING = "Timing"
"""The stage of progress in which speed is measured."""
_ALL_PAIRS_UP_TO = 4


@dataclass(frozen=True)
class Question:
    """A task's row, for showing."""

    place: str
    prompt: str
    expected: str
    match: str


@dataclass(frozen=True)
class Metric:
    """Of one of lm-eval's tasks."""

    task: str
    metric: str
    value: float
    passed: tuple[bool, ...] = ()
    """For each document, if `value` is the share that passed."""

    @property
    def interval(self) -> Interval | None:
        return wilson_interval(sum(self.passed), len(self.passed)) if self.passed else None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one model. What was not measured is None, or empty."""

    name: str
    """Short, and no other's."""
    model: str
    """Its path or its Hub name."""
    size_bytes: int
    memory_bytes: int
    """To chat with it at the default context."""
    fits: bool
    """Whether that much was free."""
    kl: float | None = None
    top1: float | None = None
    ppl: float | None = None
    backend: str | None = None
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    answers: tuple[Answer, ...] = ()
    lm_eval: tuple[Metric, ...] = ()
    error: str | None = None

    @property
    def passed(self) -> list[bool]:
        return [answer.passed for answer in self.answers]

    @property
    def task_score(self) -> float | None:
        return sum(self.passed) / len(self.answers) if self.answers else None

    @property
    def task_interval(self) -> Interval | None:
        return wilson_interval(sum(self.passed), len(self.answers)) if self.answers else None

    @property
    def cut_off(self) -> int:
        return sum(answer.cut_off for answer in self.answers)

    def against(self, baseline: Figures) -> Paired | None:
        return Paired.of(self.passed, baseline.passed) if self.answers and baseline.answers else None

    def lm_eval_against(self, baseline: Figures) -> dict[Metric, Paired]:
        theirs = {(each.task, each.metric): each.passed for each in baseline.lm_eval}
        both = ((each, theirs.get((each.task, each.metric))) for each in self.lm_eval)
        return {each: Paired.of(each.passed, passed) for each, passed in both if each.passed and passed}


class Flip(NamedTuple):
    """A row that just one of a model and the original passes."""

    row: Question
    original: Answer
    answer: Answer


class Pair(NamedTuple):
    model: Figures
    baseline: Figures
    paired: Paired
    verdict: str


@dataclass(frozen=True, kw_only=True)
class Compared:
    original: Figures
    models: tuple[Figures, ...]
    """In the order given."""
    free_bytes: int
    """Of memory, as the comparison began."""
    text: str
    """What KL was measured on."""
    tokens: int
    task: str | None = None
    rows: tuple[Question, ...] = ()
    max_tokens: int
    warnings: tuple[str, ...] = ()

    @property
    def everyone(self) -> tuple[Figures, ...]:
        return self.original, *self.models

    def flips(self, model: Figures) -> list[Flip]:
        """Those that it lost come first."""
        rows = map(Flip, self.rows, self.original.answers, model.answers)
        return sorted(
            (each for each in rows if each.original.passed != each.answer.passed), key=lambda each: each.answer.passed
        )

    @property
    def against_original(self) -> list[Pair]:
        return _pairs([(model, self.original) for model in self.models], self.original)

    def between_models(self, every: bool = False) -> list[Pair]:
        """Each against the larger ones. Of many, against the next in size alone, unless `every` pair is wanted."""
        ranked = sorted((model for model in self.models if model.answers), key=lambda model: model.size_bytes)
        every = every or len(ranked) <= _ALL_PAIRS_UP_TO
        return _pairs(list(combinations(ranked, 2) if every else pairwise(ranked)), self.original)

    @property
    def remarks(self) -> list[str]:
        """The warnings, and what makes a task's scores mean less than they seem to."""
        remarks = list(self.warnings)
        if cut := ", ".join(f"{each.cut_off:,} from {each.name}" for each in self.everyone if each.cut_off):
            longer = remedy(command="--max-tokens", page="Longest reply")
            remarks.append(
                f"Replies cut off at the limit of {self.max_tokens:,} tokens, and marked as they stood: {cut}. "
                f"Raise {longer} to let them finish."
            )
        if self.original.task_score == 0:
            remarks.append("The original passes no row, so none can be lost. Check expected, and the way of marking.")
        return remarks

    def as_json(self) -> dict[str, Any]:
        between = [
            {"model": pair.model.name, "baseline": pair.baseline.name, **_paired(pair.paired), "verdict": pair.verdict}
            for pair in self.between_models(every=True)
        ]
        return {
            "models": list(map(self._model_as_json, self.models)),
            "original": self._model_as_json(self.original),
            "between_models": between,
            "task": self.task
            and {"name": self.task, "max_tokens": self.max_tokens, "rows": list(map(asdict, self.rows))},
            "text": self.text,
            "tokens": self.tokens,
            "free_bytes": self.free_bytes,
            "warnings": self.remarks,
        }

    def _model_as_json(self, model: Figures) -> dict[str, Any]:
        pair = next((pair for pair in self.against_original if pair.model is model), None)
        standard = {} if model is self.original else model.lm_eval_against(self.original)
        return asdict(model) | {
            "task_score": model.task_score,
            "task_interval": model.task_interval,
            "cut_off": model.cut_off,
            "against_original": pair and _paired(pair.paired) | {"verdict": pair.verdict},
            "flipped": [
                asdict(row) | {"passed": answer.passed, "answer": answer.text, "original_answer": original.text}
                for row, original, answer in self.flips(model)
            ],
            "lm_eval": [
                {"task": each.task, "metric": each.metric, "value": each.value, "interval": each.interval}
                | {"against_original": _paired(standard[each]) if each in standard else None}
                for each in model.lm_eval
            ],
        }


def _pairs(wanted: list[tuple[Figures, Figures]], original: Figures) -> list[Pair]:
    return [
        Pair(model, baseline, paired, verdict(paired, model.name, ORIGINAL if baseline is original else baseline.name))
        for model, baseline in wanted
        if (paired := model.against(baseline))
    ]


def _paired(paired: Paired) -> dict[str, Any]:
    derived = {name: getattr(paired, name) for name in ("difference", "p_value", "significant", "rows_needed")}
    return asdict(paired) | derived | {"interval": paired.interval()}
