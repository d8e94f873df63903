import csv
import io
import json

import openpyxl
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from quantui.core.errors import QuantUIError
from quantui.core.pictures import Picture
from quantui.evaluation.task import read_task

TOOLS = [{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
BLANK = dict.fromkeys(("prompt", "expected", "system", "match", "tools"), "")
ROWS = [
    BLANK | {"prompt": "Bond's number, please?", "expected": "007", "system": "Be brief."},
    BLANK | {"prompt": 'Half of "three"\nin euros?', "expected": "1.50", "match": "Exact"},
    BLANK | {"prompt": "Namibia's code?", "expected": "NA"},
    BLANK
    | {"prompt": "Is it wet in Oslo?", "expected": json.dumps(CALL), "match": "tool call", "tools": json.dumps(TOOLS)},
]


def write(path, rows):
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            table = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            table.writeheader()
            table.writerows(rows)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for cells in (["My task"], [], [name.title() for name in rows[0]], *(list(row.values()) for row in rows)):
            book.active.append(cells)
        book.save(path)
    elif path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps({"rows": rows}) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def png(colour):
    Image.new("RGB", (4, 4), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".xlsx", ".parquet"])
def test_every_format_gives_the_same_task_with_its_cells_as_typed(suffix, tmp_path):
    task = read_task(write(tmp_path / f"task{suffix}", ROWS))
    assert [row.expected for row in task.rows] == [["007"], ["1.50"], ["NA"], [CALL]]
    assert [row.match for row in task.rows] == ["contains", "exact", "contains", "tool"]
    assert task.rows[0].messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": ROWS[0]["prompt"]},
    ]
    assert task.digest == read_task(write(tmp_path / "plain.jsonl", ROWS)).digest


def test_the_digest_follows_the_marking_and_notes_name_what_is_unused_or_repeated(tmp_path):
    file = write(tmp_path / "t.jsonl", [{"question": "Nought?", "answer": 0, "topic": "sums"}] * 2)
    task = read_task(file)
    assert task.rows[0].expected == ["0"] and task.digest != read_task(file, "number").digest
    assert "repeat another: 1" in task.notes[0] and "'topic'" in task.notes[1]


def test_a_list_in_a_cell_stays_text_and_is_remarked_on(tmp_path):
    task = read_task(write(tmp_path / "t.csv", [{"prompt": "Sort b, a.", "expected": "['a', 'b']"}]))
    assert task.rows[0].expected == ["['a', 'b']"] and "taken as one text" in task.notes[0]


def test_parquet_does_not_lend_a_row_the_others_parameters(tmp_path):
    other = [{"name": "time", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}]
    rows = [{"prompt": "Hi", "expected": "none", "tools": tools} for tools in (TOOLS, other)]
    tasks = [read_task(write(tmp_path / name, rows), "tool") for name in ("t.parquet", "t.jsonl")]
    assert tasks[0].digest == tasks[1].digest


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "expected": " "}, "line 2, has nothing in expected"),
        ({"prompt": "Hi", "expected": float("nan")}, "line 2, has nothing in expected"),
        ({"prompt": "Hi", "expected": "\u200b"}, "is empty"),
        ({"prompt": "", "expected": "x"}, "has no prompt"),
        ({"prompt": "Hi", "wanted": "x"}, "no column 'expected'. Its columns are 'prompt', 'wanted'"),
        ({"prompt": "Hi", "expected": "x", "match": "fuzzy"}, "contains, exact, number, json, tool"),
        ({"prompt": "Hi", "expected": "x", "match": "number"}, "expects 'x', which is not one number"),
        ({"prompt": "Hi", "expected": CALL, "match": "tool"}, "offers no tools"),
        (
            {"prompt": "Hi", "expected": "time", "match": "tool", "tools": TOOLS},
            "a call of 'time', but offers 'weather'",
        ),
        ({"prompt": "Hi", "expected": json.dumps(CALL), "tools": TOOLS}, "Mark it as tool"),
        ({"prompt": "Hi", "expected": "x", "tools": "[{"}, "tools that cannot be offered"),
        ({"prompt": [{"role": "assistant", "content": "Hi"}], "expected": "x"}, "does not end on a message to answer"),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], "expected": "x"}, "inside a"),
        ({"prompt": "Hi", "expected": "x", "image": "gone.png"}, "gone.png is not a file"),
    ],
)
def test_a_bad_row_is_refused_by_its_place(row, message, tmp_path):
    with pytest.raises(QuantUIError, match=message) as refusal:
        read_task(write(tmp_path / "t.jsonl", [ROWS[0], row]))
    assert str(refusal.value).startswith("t.jsonl, line 2,")


def test_a_file_that_is_missing_empty_or_too_long_is_refused(tmp_path):
    (tmp_path / "header.csv").write_text("prompt,expected\n")
    write(tmp_path / "long.csv", ROWS)
    for name, message in (("gone.csv", "no task file"), ("header.csv", "no rows"), ("long.csv", "more than 3 rows")):
        with pytest.raises(QuantUIError, match=message):
            read_task(tmp_path / name, most=3)


def test_a_picture_lies_beside_the_table_or_in_it(tmp_path):
    (tmp_path / "shots").mkdir()
    (tmp_path / "shots" / "red.png").write_bytes(png("red"))
    cells = "shots/red.png", "shots\\red.png", Picture.from_bytes(png("red")).data_url
    task = read_task(
        write(tmp_path / "t.csv", [{"prompt": "Colour?", "expected": "red", "image": each} for each in cells])
    )
    parts = [{"type": "image", "image": Picture.from_bytes(png("red"))}, {"type": "text", "text": "Colour?"}]
    assert [row.conversation for row in task.rows] == [[{"role": "user", "content": parts}]] * 3


def test_an_uploaded_table_reaches_only_the_pictures_that_came_with_it(tmp_path):
    def read(*cells, uploads):
        rows = [{"prompt": "Colour?", "expected": "red", "image": cell} for cell in cells]
        return read_task(write(tmp_path / "t.jsonl", rows), uploads=uploads)

    (beside := tmp_path / "a.png").write_bytes(png("red"))
    (uploaded := tmp_path / "upload").write_bytes(png("blue"))
    for cell in ("a.png", str(beside), f"../{tmp_path.name}/a.png", {"path": str(beside)}):
        with pytest.raises(QuantUIError, match=r"Upload 'a\.png' with the table"):
            read(cell, uploads={})
        assert read(cell, uploads={"a.png": uploaded}).rows[0].picture.data == png("blue")
    with pytest.raises(QuantUIError, match="Two pictures are named"):
        read("cats/a.png", "dogs/a.png", uploads={"a.png": uploaded})
