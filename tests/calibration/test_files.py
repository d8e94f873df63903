"""Every kind of file, as other programs write it, gives the same documents."""

import csv
import gzip
import io
import json
import random

import pandas
import pytest

from quantui.calibration import files, text
from quantui.calibration.sources import parse_source, read_passage
from quantui.errors import QuantUIError

TEXTS = ["NA", "007", 'He said "no, thanks"; twice.', "Two\n\nparagraphs\tand a tab", " 量化|模型 ", "[1] null"]


def documents(source):
    return list(parse_source(source).documents())


def table(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def random_texts(seed):
    rng = random.Random(seed)
    return ["x" + "".join(rng.choices('ab ,;|\t\n"\\[]{}:é模🙂', k=rng.randrange(60))) for _ in range(40)]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "rows",
    [
        [["text"], *([each] for each in TEXTS)],
        [["id", " TEXT ", "", ""], *([number, each] for number, each in enumerate(TEXTS))],
        [["id", "Body"], *([number, each] for number, each in enumerate(TEXTS))],
        [
            ["Export of 1 May"],
            [],
            ["text", "kind"],
            ["", ""],
            *([each, "text"] for each in TEXTS),
            [],
            ["text", "kind"],
        ],
    ],
    ids=["one column", "padded", "unknown name", "title and blanks"],
)
def test_a_table_as_spreadsheets_save_it(save, rows, delimiter):
    assert documents(save("rows.CSV", "\ufeff" + table(rows, delimiter=delimiter))) == TEXTS


def test_a_table_typed_with_spaces_after_its_commas(save):
    assert documents(save("rows.csv", 'id, text\n1, One\n2, "Two, three"\n')) == ["One", "Two, three"]


def test_an_indented_list_named_jsonl(save):
    assert documents(save("rows.jsonl", json.dumps([{"text": each} for each in TEXTS], indent=2))) == TEXTS


def test_a_cell_that_says_text_is_not_the_header(save):
    with pytest.raises(QuantUIError, match="columns are 'body', 'kind'"):
        documents(save("rows.csv", "body,kind\nFirst,text\nSecond,code\n"))


@pytest.mark.parametrize("seed", range(5))
def test_what_pandas_writes_reads_back(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 7 + seed)  # Rows and escapes straddle the chunks.
    texts = random_texts(seed)
    frame = pandas.DataFrame({"score": 0.5, "Text": texts})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv.gz", sep="\t", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "lines.json", orient="records", lines=True)
    frame.to_json(tmp_path / "list.json", orient="records", indent=seed)
    frame.to_json(tmp_path / "wrapped.json", orient="table")
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=9)
    for file in tmp_path.iterdir():
        assert documents(str(file)) == texts, file.name
    assert documents(str(tmp_path)) == texts * 7


def test_a_long_json_list_is_read_only_as_far_as_needed(save):
    source = save("a.json", json.dumps([{"text": "fine"}] * 50_000).encode()[:-1] + b"\xff")
    assert next(parse_source(source).documents()) == "fine"


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.gz", "a.csv.gz"])
def test_an_endless_row_is_refused(save, monkeypatch, name):
    for module in (files, text):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100_000)
    with pytest.raises(QuantUIError, match="starts a row of over"):
        documents(save(name, gzip.compress(b'{"text": "' + b"a" * 1_000_000)))


def test_a_folder_gives_each_text_file_whole_and_its_train_split(save, tmp_path):
    save("notes/b.md", "# Title\r\n\r\nBody\r\n")
    save("notes/more/a.txt", "Last")
    save("notes/a.jsonl", [{"text": "First"}])
    assert documents(str(tmp_path / "notes")) == ["First", "# Title\n\nBody\n", "Last"]
    for split in ("train", "test"):
        save(f"set/data/{split}-00000.jsonl", [{"text": split}])
    assert documents(str(tmp_path / "set")) + documents(f"{tmp_path / 'set'},split=test") == ["train", "test"]


def test_a_dataset_saved_to_disk(tmp_path):
    from datasets import Dataset

    Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path)
    assert documents(str(tmp_path)) == TEXTS


def test_any_source_gives_a_passage_to_score_on(save):
    rows = [{"text": "One.\n"}, {"instruction": "Two?", "output": "Three."}, {"text": "Unread."}]
    assert read_passage(save("a.jsonl", rows), 1) == (
        "the start of a.jsonl",
        ["One.\n\n", "User: Two?\n\nAssistant: Three.\n\n"],
    )
    assert read_passage(save("a.md", "\ufeff" + "One.\r\n" * 99), 1) == ("a.md", ["One.\n" * 99])
