"""Rows that JSON keeps inside other objects, such as `{"description": "...", "documents": [...]}`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from quantui.calibration import columns
from quantui.calibration.columns import (
    Row,
    Rows,
    fold,
    has_column,
    is_blank,
    is_conversation,
    is_objects,
    key_of,
    names_content,
)
from quantui.calibration.notes import Notes

_MAX_DEPTH = 8
_SHARED = (*columns.SYSTEM, *columns.TOOLS)
_PARTS_OF_A_CHAT = (*_SHARED, *columns.HISTORY)
_DIGITS = re.compile(r"\d+")


def unnested(rows: Rows, column: str | None, notes: Notes) -> tuple[Rows, str | None]:
    """The innermost rows, and the column to take from them: none, if the one given held the rows."""
    for _ in range(_MAX_DEPTH):
        found, rows = columns.sampled(rows)
        sample = [row for _, row in found]
        if len(sample) == 1 and not names_content(sample[0]) and (records := _records(sample[0])):
            rows = ((f"{found[0][0]} entry {key!r:.40},", row) for key, row in records.items())
            continue
        holder = _holder(sample, column)
        if holder is None:
            break
        if column and fold(column) == fold(holder) and any(_holds_objects(row.get(holder)) for row in sample):
            column = None
        rows = _opened(rows, holder, notes)
    return rows, column


def _records(row: Row) -> dict[str, Row] | None:
    """Of an object that keeps a row under each id."""
    if _is_numbered(row):
        return {key: each if isinstance(each, dict) else {"text": each} for key, each in row.items()}
    alike = is_objects([*row.values()]) and len({frozenset(each) for each in row.values()}) == 1
    return row if alike and len(row) > 1 and not _is_numbered(next(iter(row.values()))) else None


def _holder(sample: Sequence[Row], column: str | None) -> str | None:
    """The field whose list or object holds the rows, if the rows are not these."""
    sizes, prose, nested = Counter[str](), Counter[str](), dict[str, Any]()
    for key, value in chain.from_iterable(row.items() for row in sample):
        if fold(key) not in _PARTS_OF_A_CHAT:
            texts = [each for each in _walk(value) if isinstance(each, str)]
            sizes[key] += sum(map(len, texts))
            prose[key] += sum(map(len, filter(columns.is_prose, texts)))
            if is_conversation(value) and not column and not _is_request(sample[0].get("input")):
                return None
            if isinstance(value, list | dict) and sizes[key] and not _is_turns(key, value):
                nested.setdefault(key, value)
    if not nested:
        return None
    if column and has_column(sizes, column):
        return key_of(nested, column.split("+")[0])
    if column:
        return next((key for key in nested if any(_has(each, column) for each in _walk(nested[key]))), None)

    if named := [key for key in nested if names_content([key]) and fold(key) != "input"]:
        return named[0]
    if not names_content(sizes.keys() - nested.keys()):
        has_context = key_of(sizes, "context") is not None
        for key, value in nested.items():
            is_squad = has_context and is_objects(value) and has_column(value[0], "question")
            if is_squad or _is_request(value):
                return key
    if names_content(sizes) and (len(sample) > 1 or not _is_described(sample[0])):
        return None
    if len(sample) > 1 and prose.total():  # Ids, tags and addresses can outweigh a short text.
        sizes = prose
    largest = key_of(nested, "train") or max(nested, key=sizes.__getitem__)
    return largest if sizes[largest] > sum(size for key, size in sizes.items() if key not in nested) else None


def _is_request(value: Any) -> bool:
    """Such as the `body` in OpenAI's batch files, and the `input` in its preference files."""
    return isinstance(value, dict) and any(map(is_conversation, value.values()))


def _is_described(row: Row) -> bool:
    """Whether a lone object's `text` or `prompt` may only introduce its list, as it does not in an exchange."""
    return all(key_of(row, name) is None for name in (*columns.ANSWERS, *columns.INPUTS))


def _opened(rows: Rows, holder: str, notes: Notes) -> Rows:
    for where, row in rows:
        held = _listed(row.get(holder))
        if isinstance(held, dict):
            yield where, {key: value for key, value in row.items() if key != holder and key not in held} | held
            notes.leave_out(key for key in held if key != holder and not is_blank(row.get(key)))
        elif isinstance(held, list) and not is_conversation(held):
            yield from _spread(where, row, holder, held, notes)
        else:
            yield where, row


def _spread(where: str, row: Row, holder: str, items: list[Any], notes: Notes) -> Rows:
    """A row for each item. It keeps the plain fields round the list, and its own place in lists of the same length."""
    around = {key: _listed(value) for key, value in row.items() if key != holder and not is_blank(value)}
    names = around.pop("columns") if isinstance(around.get("columns"), list) and isinstance(items[0], list) else None
    shared = {key: value for key, value in around.items() if _is_shared(key, value)}
    beside = {
        key: value
        for key, value in around.items()
        if isinstance(value, list) and len(value) == len(items) and key not in shared and fold(holder) != "train"
        if not _holds_objects(value)
    }
    notes.leave_out(key for key in around if key not in shared and key not in beside)
    for index, item in enumerate(items):
        if names and isinstance(item, list):  # pandas' "split"
            item = dict(zip(map(str, names), item, strict=False))
        own = item if isinstance(item, dict) else {holder: item}
        yield f"{where} row {index + 1},", shared | {key: value[index] for key, value in beside.items()} | own


def _is_shared(key: str, value: Any) -> bool:
    if isinstance(value, list | dict):
        return fold(key) in _SHARED
    return fold(key) in (*_SHARED, "context") or not (names_content([key]) or columns.is_prose(str(value)))


def _is_turns(key: str, value: Any) -> bool:
    """Faulty turns count too, so that their fault is named."""
    wraps_rows = is_objects(value) and names_content(value[0])
    return is_conversation(value) or (fold(key) in columns.TURNS and is_objects(value) and not wraps_rows)


def _is_numbered(value: dict[str, Any]) -> bool:
    """With keys such as `0`, `1` or `doc1`, `doc2`."""
    return len(value) > 1 and len({_DIGITS.sub("0", key) for key in value}) == 1


def _listed(value: Any) -> Any:
    if isinstance(value, dict) and (records := _records(value)):
        return list(value.values() if _is_numbered(value) else records.values())
    return value or None if isinstance(value, list) else value


def _holds_objects(value: Any) -> bool:
    value = _listed(value)
    return isinstance(value, dict) or is_objects(value)


def _has(value: Any, column: str) -> bool:
    return isinstance(value, dict) and has_column(value, column)


def _walk(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, list | dict):
            waiting.extend(value.values() if isinstance(value, dict) else value)
