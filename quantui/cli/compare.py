"""`quantui compare`: its options, and its result in words."""

from __future__ import annotations

import json
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

import quantui
from quantui.cli.bars import progress_bars
from quantui.cli.chat_options import reasoning_switch
from quantui.cli.summaries import printable
from quantui.core.errors import QuantUIError
from quantui.core.units import format_size
from quantui.engine.reply import DEFAULT_MAX_TOKENS
from quantui.evaluation.marking import DEFAULT_MATCH, MARKERS
from quantui.evaluation.significance import verdict

if TYPE_CHECKING:
    from quantui.evaluation.compared import Compared, Figures
    from quantui.evaluation.significance import Interval

_FLIPS_SHOWN = 5
_LINE = 160


def add_compare_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="results, Hub names, folders or GGUF files, made from one original")
    add("--task", metavar="FILE", help="a table with the columns prompt and expected")
    add("--match", choices=list(MARKERS), help=f"how a reply is marked (default: {DEFAULT_MATCH})")
    add(
        "--max-tokens", type=int, metavar="N", help=f"longest reply, with its reasoning (default: {DEFAULT_MAX_TOKENS})"
    )
    add(
        "--reasoning",
        type=reasoning_switch,
        metavar="on|off|LEVEL",
        help="whether the models reason before they answer (default: as their template has it)",
    )
    add("--lm-eval", action="append", metavar="TASK", help="one of lm-eval's tasks, or its YAML file; may be repeated")
    add("--lm-eval-limit", type=int, metavar="N", help="only the first N documents of each of those")


def run(as_json: bool, **options: Any) -> None:
    if "task" not in options and (stray := options.keys() & {"match", "max_tokens", "reasoning", "chat_template"}):
        raise QuantUIError(f"--{min(stray).replace('_', '-')} is for a task's rows. Add --task FILE, or leave it out.")
    latest: dict[str, Compared] = {}
    try:
        with progress_bars() as on_progress:
            found = quantui.compare(**options, on_progress=on_progress, on_figures=lambda now: latest.update(now=now))
    except KeyboardInterrupt:
        if latest and not as_json:
            print(printable(in_words(latest["now"])))
        raise
    print(json.dumps(found.as_json()) if as_json else printable(in_words(found)), flush=True)
    if failures := [f"Measuring {each.name} failed. {each.error}" for each in found.everyone if each.error]:
        raise QuantUIError("\n".join(failures))


def in_words(found: Compared) -> str:
    about = [f"The original is {found.original.model}. KL is on {found.tokens:,} tokens ({found.text})."]
    about += [f"The task is {found.task}, with {len(found.rows):,} rows. Intervals are 95%."] if found.task else []
    parts = [
        _figures(found),
        about,
        [pair.verdict for pair in (*found.against_original, *found.between_models())],
        *(list(_flips(found, model)) for model in found.models),
        _standard(found),
        [f"Warning: {remark}" for remark in found.remarks],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _figures(found: Compared) -> list[str]:
    def cells(model: Figures) -> list[str]:
        paired = None if model is found.original else model.against(found.original)
        row = [
            model.name,
            format_size(model.size_bytes),
            format_size(model.memory_bytes) + ("" if model.fits else " (too large)"),
            _shown(model.tokens_per_second, ",.1f"),
            _shown(model.kl, ".4f"),
            _shown(model.top1, ".1%"),
        ]
        change = (
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (paired.difference, *paired.interval())))
            if paired
            else "-"
        )
        return [*row, _share(model.task_score, model.task_interval), change] if found.task else row

    header = ["Model", "Size", "Memory", "Tokens/s", "KL", "Top-1", *["Task", "Change, in points"] * bool(found.task)]
    return _aligned([header, *map(cells, found.everyone)])


def _flips(found: Compared, model: Figures) -> Iterator[str]:
    def line(label: str, text: str) -> str:
        words = " ".join(text.split()) or "(nothing)"
        return f"    {label:<10}{words[:_LINE]}{'...' * (len(words) > _LINE)}"

    for gained, verb in ((False, "lost"), (True, "gained")):
        if flips := [flip for flip in found.flips(model) if flip.answer.passed == gained]:
            yield f"Rows that {model.name} {verb}:"
        for row, original, answer in flips[:_FLIPS_SHOWN]:
            yield f"  {row.place}"
            yield from map(
                line,
                ("prompt", "expected", "original", "answer"),
                (row.prompt, row.expected, original.text, answer.text),
            )
        if flips[_FLIPS_SHOWN:]:
            yield f"  And {len(flips) - _FLIPS_SHOWN:,} more, which --json lists."


def _standard(found: Compared) -> list[str]:
    rows = [
        [each.task, each.metric, model.name, _share(each.value, each.interval) if each.passed else f"{each.value:.4g}"]
        for model in found.everyone
        for each in model.lm_eval
    ]
    verdicts = [
        f"{each.task}, {each.metric}: {verdict(paired, model.name, found.original.name)}"
        for model in found.models
        for each, paired in model.lm_eval_against(found.original).items()
    ]
    rows.sort(key=lambda row: row[:2])
    return [*_aligned([["lm-eval task", "Metric", "Model", "Value"], *rows]), *verdicts] if rows else []


def _shown(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _share(value: float | None, interval: Interval | None) -> str:
    return f"{value:.1%} ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "-"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return ["".join(row).rstrip() for row in padded]
