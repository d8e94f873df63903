"""Every kind of file, as other programs write it, gives the same documents."""

import csv
import gzip
import io
import json
import random
import zipfile

import openpyxl
import pandas
import pytest

from quantui.calibration import files, text, workbook
from quantui.calibration.notes import Notes
from quantui.calibration.sources import parse_source
from quantui.core.errors import QuantUIError
from tests.calibration.reading import documents, read

TEXTS = ["NA", "007", 'He said "no, thanks"; twice.', "Two\n\nparagraphs\tand a tab", "量化|模型", "[1] null"]


def table(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def random_texts(seed):
    rng = random.Random(seed)
    return ["x" + "".join(rng.choices('ab ,;|\t\n"\\[]{}:é模🙂', k=rng.randrange(60))) + "x" for _ in range(40)]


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
    assert documents(save("rows.csv", "body,kind\nFirst,text\nSecond,code\n")) == ["First", "Second"]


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
    frame.to_json(tmp_path / "columns.json")
    frame.to_json(tmp_path / "index.json", orient="index")
    frame.to_json(tmp_path / "split.json", orient="split")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=9)
    for file in tmp_path.iterdir():
        assert documents(str(file)) == texts, file.name
    assert documents(str(tmp_path)) == texts * 11


def test_a_long_json_list_is_read_only_as_far_as_needed(save):
    source = save("a.json", json.dumps([{"text": "fine"}] * 50_000).encode()[:-1] + b"?")
    assert next(parse_source(source).documents(Notes())) == "fine"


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


REVIEWS = ["Good value, and it came early.", "Too small for two people.", "Broke, then broke again."]


@pytest.mark.parametrize(
    "content",
    [
        "Review Text\n" + "\n".join(REVIEWS),
        table([["Review Text"], *zip(REVIEWS)]),
        table([["Our shop, May 2024"], [], ["Review Text"], *zip(REVIEWS)]),
        table([["Our shop", ""], ["", ""], ["No.", "What did you think?"], *enumerate(REVIEWS)]),
        table([["Exported by", "Ada"], [], ["id", "text"], *enumerate(REVIEWS)]),
        table([["Prompts"], ["id", "text"], *enumerate(REVIEWS)]),
        table([["Name", "Date", "Feedback"], *(["Ada King", "1 May 2024", each] for each in REVIEWS)]),
        "sep=;\r\n" + table([["id", "Meinung"], *enumerate(REVIEWS)], delimiter=";"),
        "```csv\n" + table([["text"], *zip(REVIEWS)]) + "```\n",
        table([["text", "stars"], *zip(REVIEWS, "512", strict=True), ["Total", 8]]),
        table([["text", "note", "note"], *([each, "a", "b"] for each in REVIEWS)]),
        "# Exported: 2024-05-01\n# Source: shop\n" + table([["Review Text"], *zip(REVIEWS)]),
        "Nr, Meinung\n" + "".join(f'{number}, "{each}"\n' for number, each in enumerate(REVIEWS)),
        "\n".join(REVIEWS).replace(" ", "\xa0"),
        table(enumerate(REVIEWS)),
        *(table([["", name], *enumerate(REVIEWS)]) for name in ("text", "Feedback", 0)),
        table([["Report:", "Tents"], ["Author:", "Ada"], ["id", "text"], *enumerate(REVIEWS)]),
        "# Exported, by hand\n" + table([["id", "text"], *enumerate(REVIEWS)]),
        table([["Questions"], ["prompt"], *zip(REVIEWS)]),
        table([["Timestamp", "How was it?"], *([f"2024/05/01 9:00:0{n} AM GMT+1", REVIEWS[n]] for n in range(3))]),
        table([["ID", "How was it?"], *([f"A{number}", each] for number, each in enumerate(REVIEWS))]),
        table([["conversation", "text"], *enumerate(REVIEWS)]),
        table([["Question", "Response"], *enumerate(REVIEWS)]),
        table([number, each, "text"] for number, each in enumerate(REVIEWS)),
    ],
)
def test_a_table_gives_its_text_whatever_stands_round_it(save, content):
    assert documents(save("reviews.csv", content)) == REVIEWS


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1252", ["The café opens at nine.", "It’s £5 – “cheap”, he said."]),
        ("cp1252", ["Où est la bibliothèque ?", "Größe und Maße für 5 €"]),
        ("cp1250", ["Dlaczego niebo jest błękitne?", "Gdzie są książki?"]),
        ("cp1251", ["Почему небо голубое?"]),
        ("gbk", ["为什么天空是蓝色的？"]),
        ("big5", ["為什麼天空是藍色的？"]),
        ("cp932", ["空はなぜ青いのですか？"]),
        ("cp949", ["하늘은 왜 파란가요?"]),
        ("utf-16", ["Café 你好 🙂"]),
    ],
)
def test_a_short_table_in_the_encodings_that_excel_saves(save, encoding, texts):
    found, notes = read(save("a.csv", table([["id", "text"], *enumerate(texts)], delimiter="\t").encode(encoding)))
    assert found == texts
    assert any("was read as" in remark for remark in notes.remarks) != encoding.startswith("utf")


def test_accents_that_come_late_are_still_utf_8(save, monkeypatch):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 100)
    assert documents(save("a.txt", "plain " * 50 + "cafe\u0301")) == ["plain " * 50 + "café"]


def test_a_log_with_colour_codes_is_text(save):
    log = "\x1b[31merror\x1b[0m: no café\n" * 20
    assert documents(save("a.txt", log)) == [log]


def test_a_blank_note_does_not_stop_its_folder(save, tmp_path):
    for name, content in (("a.md", "First"), ("b.md", "\ufeff\r\n"), ("c.md", "Last")):
        save(f"notes/{name}", content)
    assert documents(tmp_path / "notes") == ["First", "Last"]


def test_test_data_is_left_out_beside_train_data(save, tmp_path):
    for split in ("train", "test"):
        save(f"set/{split}_data.txt", split)
    assert documents(tmp_path / "set") == ["train"]


def test_text_keeps_the_characters_that_its_writer_chose(save):
    written = "Pourquoi\xa0? Il fait 20\xa0°C, à 5\u212b près. \u095b"
    assert documents(save("a.txt", written)) == documents(save("a.jsonl", [{"text": written}])) == [written]


def test_a_workbook_gives_the_sheet_with_the_table_and_names_the_others(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["These reviews were gathered in May, from everyone who bought a tent. " * 9])
    sheet = book.create_sheet("Data")
    for row in (["Reviews"], [], [None, "id", "text"], *([None, *each] for each in enumerate(REVIEWS))):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    found, notes = read(tmp_path / "a.xlsx")
    assert found == REVIEWS
    assert "'Data' is read, and not 'Sheet'" in next(iter(notes.remarks))


def test_a_workbook_that_unpacks_hugely_is_refused_unopened(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1_000_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2_000_000))
    with pytest.raises(QuantUIError, match=r"unpacks to 2.* MB, over the limit"):
        documents(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("value", "unused"),
    [
        ({"description": "Tent reviews", "documents": REVIEWS}, ["description"]),
        ({"description": "What people said of our tents.", "documents": REVIEWS}, ["description"]),
        ({"text": "Tent reviews", "documents": REVIEWS}, ["text"]),
        ({"meta": {"by": "Ada"}, "result": {"items": [{"body": each} for each in REVIEWS]}}, ["meta"]),
        ({"train": REVIEWS, "test": ["Held out from training, and a little longer than the others."] * 3}, ["test"]),
        ({"text": REVIEWS, "stars": [5, 2, 1]}, ["stars"]),
        ({f"doc{number}": each for number, each in enumerate(REVIEWS)}, []),
        ({key: {"text": each, "stars": 1} for key, each in zip("abc", REVIEWS, strict=True)}, ["stars"]),
        ([{"id": "a", "review": {"text": each, "lang": "en"}} for each in REVIEWS], ["id", "lang"]),
        ([{"content": each, "tags": ["camping gear", "summer sale", "two people"]} for each in REVIEWS], ["tags"]),
        ([{"context": each, "entities": [{"text": "tent"}]} for each in REVIEWS], ["entities"]),
        ([{"title": "Tents", "paragraphs": REVIEWS[:2]}, {"title": "More", "paragraphs": REVIEWS[2:]}], ["title"]),
        ([{"text": each, "tags": ["long tag " * 9], "meta": {"by": "Ada"}} for each in REVIEWS], ["tags", "meta"]),
    ],
)
def test_nested_json_gives_its_documents_and_names_every_other_field(save, value, unused):
    found, notes = read(save("a.json", json.dumps(value)))
    assert (found, list(notes.unused)) == (REVIEWS, unused)


@pytest.mark.parametrize("column", ["fr", "pairs"])
def test_a_nested_column_can_be_named(save, column):
    pairs = [{"fr": each} | ({"en": "Some other words to read."} if column == "fr" else {}) for each in REVIEWS]
    source = save("a.json", json.dumps({"about": "A long account of it. " * 20, "pairs": pairs}))
    assert documents(f"{source},column={column}") == REVIEWS


@pytest.mark.parametrize(
    "names",
    [
        ["train-times.txt", "dev-notes.txt", *(f"note-{number}.txt" for number in range(10))],
        ["train-01.md", *(f"dev-{number:02}.md" for number in range(11))],
        ["train.md", "dev.md", "holiday.md", "shopping.md"],
    ],
)
def test_notes_are_not_taken_for_splits(save, tmp_path, names):
    for name in names:
        save(f"notes/{name}", name)
    assert documents(tmp_path / "notes") == sorted(names)


def test_an_answer_whose_question_is_blank_is_still_read(save):
    source = save("answers.csv", "id,question,answer\n1,Why?,Because.\n2,,It rained all day.\n")
    exchange = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    assert documents(source) == [exchange, "It rained all day."]
