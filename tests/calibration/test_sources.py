import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from quantui.calibration.sources import TextSource, check_sources, parse_source
from quantui.calibration.text import read_text
from quantui.calibration.windows import calibration_windows
from quantui.core.errors import QuantUIError
from tests.calibration.reading import documents

TEXTS = ["Première ligne.\nSecond line.", "量化模型\u2028很小。"]
CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Hi"}]
AS_SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize("change", AS_SAVED.values(), ids=AS_SAVED)
def test_text_as_saved_gives_the_same_tokens(tokenizer, save, change):
    text = "\n\n".join(TEXTS * 3) + "\n"
    source = save("notes.txt", change(text))
    assert read_text(source) == text
    assert calibration_windows(tokenizer, [source], 1, 512, 0).tokens.tolist() == [tokenizer(text).input_ids]


@pytest.mark.parametrize(
    "change",
    [
        *AS_SAVED.values(),
        str.rstrip,
        lambda text: "\n" + text.replace("\n", '\n \t\n{}\n{"text": null}\n{"id": 1, "text": " "}\n'),
        lambda text: text.replace("\\n", "\\r\\n"),
        lambda text: text.replace('"text"', '"TEXT "'),
        lambda text: text.replace('"text"', '"id": 3, "body"'),
        lambda text: text.replace('"text"', '"url": "x", "Text"'),
    ],
)
def test_jsonl_as_saved_gives_the_same_documents(save, change):
    assert documents(save("rows.JSONL", change(jsonl({"text": text} for text in TEXTS)))) == TEXTS


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hello there", "Messages": CHAT},
        {"id": "a", "dialogue": CHAT},
        {"question": "Hello there", "answer": "Hi"},
        {"input": "Hello there", "output": "Hi"},
        {"custom_id": "a", "method": "POST", "body": {"model": "m", "messages": CHAT}},
        {"messages": CHAT[:1], "response": "Hi"},
        CHAT,
        {"instruction": "Hello there", "input": "", "output": "Hi", "text": "### Instruction: ..."},
        {"Instruction": "", "Input": "Hello there", "Output": "Hi"},
        {"prompt": "Hello there", "completion": "Hi"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"id": "x", "conversations": [{"from": "human", "value": "Hello there"}, {"from": "gpt", "value": "Hi"}]},
        {"conversation": [{"human": "Hello there", "assistant": "Hi"}]},
        {"messages": json.dumps(CHAT)},
        {"messages": str(CHAT)},
        {"text": None, "messages": [turn | {"tool_calls": None} for turn in CHAT]},
        {"messages": [{"Role": turn["role"].title(), "Content": turn["content"]} for turn in CHAT]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
    ],
)
def test_spellings_of_a_conversation(save, row):
    assert documents(save("chat.jsonl", [row])) == [CHAT]


def test_an_alpaca_row_keeps_every_part(save):
    row = {
        "system": "Be brief.",
        "history": [["Hello there", "Hi"]],
        "instruction": "Add.",
        "input": "2, 2",
        "output": 4,
    }
    last = [{"role": "user", "content": "Add.\n\n2, 2"}, {"role": "assistant", "content": "4"}]
    assert documents(save("a.jsonl", [row])) == [[{"role": "system", "content": "Be brief."}, *CHAT, *last]]


def test_two_named_columns_make_a_chat(save):
    assert documents(save("a.csv", "Q;A\nHello there;Hi\n") + ",column=q+a") == [CHAT]


def test_a_named_column_wins(save):
    assert documents(save("a.jsonl", [{"text": "no", "Answer": "yes"}]) + ", Column = answer") == ["yes"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \r\n\n", "is empty"),
        pytest.param("a.txt", b"fine\n" * 800_001 + b"\xff", "line 800002, is not in the encoding", id="late-byte"),
        ("a.txt", bytes(range(256)), "is not a text file"),
        ("a.xls", "a", "export it as text, CSV or .xlsx"),
        ("a.xlsx", "PK", "cannot be read as a workbook"),
        ("a.txt.gz", gzip.compress(b"some text")[:-6], "Cannot read"),
        ("a.parquet", "PAR1", "cannot be read as a table"),
        ("a.csv", " \n,,\n", "is empty"),
        ("a.csv", "english;french\nA;B\n", "columns are 'english', 'french'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4, has 3 cells under 2"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2, has a quote that does not close"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "never closed"),
        ("a.json", '[{"text": "a"},\n{"text":\n b}]', "line 3, is not valid JSON"),
        ("a.jsonl", [{"instruction": "a", "output": "b", "history": ["c"]}], "history that is not a list"),
        ("a.jsonl", "\n\n", "is empty"),
        ("a.jsonl", [{"text": ""}], "is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "cut', "line 3, is not valid JSON"),
        pytest.param("a.jsonl", "[" * 200_000, "line 1, is not valid JSON", id="deep"),
        ("a.json", '{"texts": [\n"a",\n]}', "a comma after the last item"),
        ("a.json", "[7]", "line 1, is not a JSON object"),
        ("a.jsonl", [{"q": "a", "a": "b"}], "columns are 'q', 'a'"),
        ("a.jsonl", [{"text": "a"}, {"body": "b"}], "line 2, has no column 'text'"),
        ("a.jsonl", [{"messages": [{"role": "chef", "content": "a"}]}], "the role 'chef'. Use one of"),
        ("a.jsonl", [{"text": 7}], "line 1, holds 7 where text"),
        ("a.jsonl", [{"text": "half \ud83d"}], "line 1, holds '\\ud83d'"),
        ("a.jsonl", [{"messages": [{"who": "human", "said": "a"}]}], "keys are 'who', 'said'"),
        ("a.jsonl", [{"messages": [{"role": "user", "content": 7}]}], "text content"),
    ],
)
def test_the_preflight_names_the_file_and_its_fault(save, name, content, words):
    source = save(name, content)
    with pytest.raises(QuantUIError) as error:
        check_sources([source])
    assert source in str(error.value)
    assert words in str(error.value)


def test_names_as_typed(save, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    odd, rows = save("我的 notes,split=2.txt", "a"), save("a,b.jsonl", "")
    assert parse_source(' "~/我的 notes,split=2.txt" ') == TextSource("text", odd)
    assert parse_source(f"'{rows}',column=body") == TextSource("jsonl", rows, column="body")
    assert parse_source("org/set, config=v1.0,split=test") == TextSource("hub", "org/set", "v1.0", "test")
    assert parse_source(f"\u202a{Path(rows).as_uri()},weight=0.5") == TextSource("jsonl", rows, weight=0.5)
    page = "https://huggingface.co/datasets/org/set"
    assert parse_source(f"{page}/") == parse_source(f"{page}/tree/main") == TextSource("hub", "org/set")
    assert parse_source(f"{page}/viewer/zh/test?row=3,split=dev") == TextSource("hub", "org/set", "zh", "dev")
    assert parse_source(f"{page}/blob/main/a%20b.json") == TextSource("hub", "org/set", file="a b.json")


@pytest.mark.parametrize(
    "typed",
    ["notes.txt", "notes", "dta/notes.txt", "data/notes", "data/a.jsnol", "./notes", "~/x", "/x", "a/b/c", "a b/c"],
)
def test_a_mistyped_path_is_not_taken_for_a_dataset(tmp_path, monkeypatch, typed):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuantUIError, match=r"no calibration file or folder at .* Check the path"):
        parse_source(typed)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (" ", "is blank"),
        ("org/set,colum=x", "'colum' does not apply .* config, split, column"),
        *((f"org/set,weight={weight}", "Give a number above 0") for weight in ("0", "-1", "nan", "inf", "two", "")),
        ("https://example.com/a.txt", "download the file"),
        ("org/set,split=a,split=b", "sets split twice"),
        (f"{__file__},split=x", "'split' does not apply"),
    ],
)
def test_bad_settings(typed, words):
    with pytest.raises(QuantUIError, match=words):
        parse_source(typed)


def test_the_preflight_stays_light(save):
    script = (
        "import sys; from quantui.calibration.sources import check_sources; check_sources(sys.argv[1:]);"
        "print(sorted({'torch', 'datasets', 'transformers'} & set(sys.modules)))"
    )
    sources = [save("a.txt", "a"), save("a.jsonl", [{"text": "a"}]), save("a.csv", "text\na")]
    sources.append(str(Path(sources[0]).parent))
    assert subprocess.check_output([sys.executable, "-c", script, *sources], text=True).strip() == "[]"
