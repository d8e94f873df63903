"""Turns as files: text or JSON for a conversation, and tables for a batch."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict

from quantui.jobs.conversation import Answer, Turn

_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "＝", "＋", "－", "＠")
_CELL_CHARACTERS = 32_767
_CUT = " [cut here: the JSON export has all of it]"

Shown = Callable[[str], str]
"""Turns an error message into what its reader may see."""
Cell = str | float | None


def as_text(turns: Sequence[Turn], shown: Shown) -> bytes:
    parts, system = [], ""
    for turn in turns:
        first = next(iter(turn.answers.values())).messages[0]
        if first["role"] == "system" and first["content"] != system:
            parts.append(f"[System]\n{(system := first['content'])}")
        parts.append(f"[You]\n{turn.prompt}")
        parts += (f"[{answer.name}]\n{answer.text or shown(answer.error)}" for answer in turn.answers.values())
    return ("\n\n".join(parts) + "\n").encode(errors="replace")


def as_json(turns: Sequence[Turn], shown: Shown) -> bytes:
    def described(answer: Answer) -> dict[str, object]:
        tokens = answer.reply.tokens if answer.reply else []
        return {**_figures(answer, shown), "revision": answer.model.revision, "messages": answer.messages, "ids": tokens}

    listed = [
        {"prompt": turn.prompt, "sampling": asdict(turn.sampling), "answers": [*map(described, turn.answers.values())]}
        for turn in turns
    ]
    return json.dumps({"version": _VERSION, "turns": listed}, indent=2, ensure_ascii=False).encode(errors="replace")


def as_csv(turns: Sequence[Turn], shown: Shown) -> bytes:
    """CSV has no types, so an apostrophe keeps a spreadsheet from running a cell as a formula."""

    def inert(cell: Cell) -> Cell:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell

    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in _table(turns, shown))
    return file.getvalue().encode("utf-8-sig", errors="replace")  # Excel needs the mark.


def as_workbook(turns: Sequence[Turn], shown: Shown) -> bytes:
    from xlsxwriter import Workbook

    file = io.BytesIO()
    with Workbook(file, {"in_memory": True}) as book:
        sheet, rows = book.add_worksheet("Replies"), _table(turns, shown)
        top = book.add_format({"valign": "top"})
        text = book.add_format({"valign": "top", "text_wrap": True, "num_format": "@"})
        sheet.freeze_panes(1, 1)
        for column, name in enumerate(rows[0]):
            sheet.set_column(column, column, 60 if str(name).endswith(("prompt", "text")) else 16)
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                if isinstance(cell, str):
                    whole = len(cell) <= _CELL_CHARACTERS
                    sheet.write_string(number, column, cell if whole else cell[: _CELL_CHARACTERS - len(_CUT)] + _CUT, text)
                elif cell is not None:
                    sheet.write_number(number, column, cell, top)
    return file.getvalue()


def _table(turns: Sequence[Turn], shown: Shown) -> list[list[Cell]]:
    rows = []
    for turn in turns:
        row: dict[str, Cell] = {"prompt": turn.prompt}
        for side, answer in turn.answers.items():
            row |= {f"{('left', 'right')[side]}_{key}": value for key, value in _figures(answer, shown).items()}
        rows.append(row | {"seed": str(turn.sampling.seed)})  # A spreadsheet's number holds only 15 digits.
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _figures(answer: Answer, shown: Shown) -> dict[str, Cell]:
    reply = answer.reply
    return {
        "text": answer.text,
        "model": answer.name,
        "backend": reply and reply.backend,
        "tokens": reply and len(reply.tokens),
        "tokens_per_second": reply and round(reply.tokens_per_second, 1),
        "seconds_to_first_token": reply and round(reply.time_to_first_token, 3),
        "memory_bytes": answer.memory and answer.memory.resident,
        "finish_reason": reply and reply.finish_reason,
        "error": shown(answer.error),
    }
