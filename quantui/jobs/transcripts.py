"""Chats as files to export: text or JSON for a conversation, and CSV or JSON for a batch."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from quantui.jobs.chat_store import SavedChat
from quantui.jobs.chat_versions import every_turn
from quantui.jobs.conversation import SIDE_NAMES, Answer, Turn
from quantui.jobs.prompts import PromptRow, Prompts

_VERSION = 3
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)

Shown = Callable[[str], str]
"""Turns an error message into what its reader may see."""
Cell = str | float | None


def as_text(chat: SavedChat, shown: Shown) -> bytes:
    parts, system = [], ""
    for place, turn in enumerate(chat.turns):
        if turn.system != system:
            parts.append(f"[System]\n{turn.system}" if turn.system else "[No system prompt from here on]")
        system = turn.system
        parts += _asking_text(turn, chat.turns[place - 1])
        parts += (_answer_text(answer, shown) for answer in turn.answers.values())
    return ("\n\n".join(parts) + "\n").encode(errors="replace")


def as_json(chat: SavedChat, shown: Shown) -> bytes:
    exported: dict[str, object] = {"version": _VERSION, "turns": [_turn_json(turn, shown) for turn in chat.turns]}
    shown_pictures = (digest for turn in every_turn(chat.turns) for digest in turn.pictures if digest in chat.pictures)
    exported |= {"title": chat.title, "pictures": {digest: chat.pictures[digest].data_url for digest in shown_pictures}}
    if prompts := chat.prompts:
        rows = [{"cells": row.cells, "turn": place} for row, place in _rows(prompts)]
        exported |= {"file": prompts.file, "column": prompts.column, "unused": prompts.unused, "rows": rows}
    return json.dumps(exported, indent=2, ensure_ascii=False).encode(errors="replace")


def as_csv(chat: SavedChat, shown: Shown) -> bytes:
    """A row for each row of the batch's file: its own cells, then the answers."""
    assert chat.prompts
    answers = [_turn_cells(turn, shown) for turn in chat.turns]
    names, file = _column_names(chat, list(answers[0])), io.StringIO()
    columns = list(dict.fromkeys([*names.values(), *answers[0]]))
    writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow({column: _inert(column) for column in columns})
    for row, place in _rows(chat.prompts):
        cells = {} if place is None else {name: _inert(cell) for name, cell in answers[place].items()}
        writer.writerow(cells | {names[name]: _file_cell(cell) for name, cell in row.cells.items() if name in names})
    return file.getvalue().encode("utf-8-sig", errors="replace")  # Excel needs the mark.


def _asking_text(turn: Turn, before: Turn) -> list[str]:
    if turn.results:
        return [f"[Result of {shared.call.name}]\n{turn.result_of(shared)}" for shared in before.calls]
    return ["\n".join(filter(None, ["[You]", *["[Picture]"] * len(turn.pictures), turn.prompt]))]


def _answer_text(answer: Answer, shown: Shown) -> str:
    notes = [
        answer.cut.capitalize() if answer.done else "Still being written",
        answer.error and f"Error: {shown(answer.error)}",
        answer.reply.notice if answer.reply else "",
    ]
    lines = [
        f"[{answer.name}]",
        answer.reasoning and f"[Reasoning]\n{answer.reasoning}\n[End of reasoning]",
        answer.text,
        *(f"[Calls {call.name}] {call.arguments}" for call in answer.calls),
        *(f"[{note}]" for note in notes if note),
    ]
    return "\n".join(filter(None, lines))


def _turn_json(turn: Turn, shown: Shown) -> dict[str, object]:
    def described(answer: Answer) -> dict[str, object]:
        return {
            **_figures(answer, shown),
            "reasoning": answer.reasoning,
            "tool_calls": [call.as_dict() for call in answer.calls],
            "context": answer.context or None,
            "chat_template": answer.model.chat_template,
            "revision": answer.model.revision,
            "messages": answer.messages,
            "ids": answer.reply.tokens if answer.reply else [],
            "sampling": asdict(answer.reply.sampling) if answer.reply else None,
        }

    first, *others = map(asdict, turn.used or [turn.sampling])
    return {
        "prompt": turn.prompt,
        "sampling": {
            key: value if all(each[key] == value for each in others) else None for key, value in first.items()
        },
        "cpu_shared": turn.crowded,
        "answers": [*map(described, turn.answers.values())],
        "settings": turn.steering.settings,
        "pictures": turn.pictures,
        "other_versions": [[_turn_json(each, shown) for each in version] for version in turn.versions],
    }


def _turn_cells(turn: Turn, shown: Shown) -> dict[str, Cell]:
    cells: dict[str, Cell] = {"prompt": turn.prompt}
    for side, answer in turn.answers.items():
        figures = _figures(answer, shown) | {
            name: getattr(answer.reply.sampling, name) if answer.reply else None
            for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens")
        }
        cells |= {f"{SIDE_NAMES[side]}_{key}": value for key, value in figures.items()}
    cells |= {"seed": turn.sampling.seed, "system_prompt": turn.system, "cpu_shared": json.dumps(turn.crowded)}
    for side, answer in turn.answers.items():
        calls = json.dumps([call.as_dict() for call in answer.calls], ensure_ascii=False) if answer.calls else ""
        cells |= {f"{SIDE_NAMES[side]}_reasoning": answer.reasoning, f"{SIDE_NAMES[side]}_tool_calls": calls}
    return cells


def _figures(answer: Answer, shown: Shown) -> dict[str, Cell]:
    reply = answer.reply
    return {
        "text": answer.text,
        "model": answer.name,
        "backend": reply.backend if reply else None,
        "general_path": reply.general_path if reply else None,
        "tokens": len(reply.tokens) if reply else None,
        "tokens_per_second": round(reply.tokens_per_second, 1) if reply else None,
        "plain_tokens_per_second": round(reply.plain_tokens_per_second or reply.tokens_per_second, 1)
        if reply
        else None,
        "drafted_tokens": reply.drafted_tokens if reply else None,
        "accepted_tokens": reply.accepted_tokens if reply else None,
        "seconds_to_first_token": round(reply.time_to_first_token, 3) if reply else None,
        "memory_bytes": answer.memory.resident if answer.memory else None,
        "finish_reason": reply.finish_reason if reply else None,
        "error": shown(answer.error),
        "notice": reply.notice if reply else "",
    }


def _rows(prompts: Prompts) -> Iterator[tuple[PromptRow, int | None]]:
    """Each row of the file, with the place of the turn that answers it."""
    places = iter(range(len(prompts.rows)))
    return ((row, next(places) if row.conversation else None) for row in prompts.rows)


def _column_names(chat: SavedChat, ours: list[str]) -> dict[str, str]:
    """The name of each of the file's columns in the export. Ours keep theirs, so that a script can rely on them."""
    assert chat.prompts
    columns = chat.prompts.columns
    names: dict[str, str] = {}
    asked = zip((row for row in chat.prompts.rows if row.conversation), chat.turns, strict=True)
    if all(str(row.cells.get("prompt")).strip() == turn.prompt.strip() for row, turn in asked):
        ours = [name for name in ours if name != "prompt"]  # The file's own says the same.
    elif len(columns) == 1 and not chat.prompts.column:  # A text file's lines are the prompts.
        return {}
    for column in columns:
        name = column
        while name in ours or name in names.values() or (name != column and name in columns):
            name = f"file_{name}"
        names[column] = name
    return names


def _file_cell(cell: Any) -> Cell:
    """A negative number stays as it was, so that it can be joined on."""
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return cell if isinstance(cell, str) and _NUMBER.fullmatch(cell) else _inert(cell)


def _inert(cell: Cell) -> Cell:
    """CSV has no types, so an apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
