"""Turns as files: text or JSON for a conversation, and CSV or JSON for a batch."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict

from quantui.jobs.conversation import Answer, Turn

_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")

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
        return {
            **_figures(answer, shown),
            "revision": answer.model.revision,
            "messages": answer.messages,
            "ids": tokens,
        }

    listed = [
        {"prompt": turn.prompt, "sampling": asdict(turn.sampling), "answers": [*map(described, turn.answers.values())]}
        for turn in turns
    ]
    return json.dumps({"version": _VERSION, "turns": listed}, indent=2, ensure_ascii=False).encode(errors="replace")


def as_csv(turns: Sequence[Turn], shown: Shown) -> bytes:
    """CSV has no types, so an apostrophe keeps a spreadsheet from running a cell as a formula."""

    def inert(cell: Cell) -> Cell:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell

    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in _table(turns, shown))
    return file.getvalue().encode("utf-8-sig", errors="replace")  # Excel needs the mark.


def _table(turns: Sequence[Turn], shown: Shown) -> list[list[Cell]]:
    rows = []
    for turn in turns:
        row: dict[str, Cell] = {"prompt": turn.prompt}
        for side, answer in turn.answers.items():
            row |= {f"{('left', 'right')[side]}_{key}": value for key, value in _figures(answer, shown).items()}
        rows.append(row | {"seed": turn.sampling.seed})
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _figures(answer: Answer, shown: Shown) -> dict[str, Cell]:
    reply = answer.reply
    return {
        "text": answer.text,
        "model": answer.name,
        "backend": reply.backend if reply else None,
        "tokens": len(reply.tokens) if reply else None,
        "tokens_per_second": round(reply.tokens_per_second, 1) if reply else None,
        "seconds_to_first_token": round(reply.time_to_first_token, 3) if reply else None,
        "memory_bytes": answer.memory.resident if answer.memory else None,
        "finish_reason": reply.finish_reason if reply else None,
        "error": shown(answer.error),
    }
