"""Calibrating and scoring on rows with pictures."""

import base64
import csv
import functools
import json
import math

import pyarrow
import pytest
import torch
from pyarrow import parquet

import quantui
from quantui.calibration.checks import check_texts
from quantui.calibration.windows import calibration_windows
from quantui.core.errors import QuantUIError
from quantui.core.paths import home
from quantui.models.picture_table import PictureTable
from quantui.models.tower import Tower
from quantui.sources.source import inspect_source
from tests.picture_models import PictureModel, asking, drawn

RED, BLUE = drawn("red"), drawn("blue")
QUESTION, ANSWER = "Describe this picture.", "A red oval lies on a grey ground, which is lighter below."


def chat(picture, answer=ANSWER):
    return [asking(picture, QUESTION), {"role": "assistant", "content": answer}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda family: PictureModel(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def read(tiny):
    table = PictureTable(inspect_source(tiny("gemma3").folder))

    def read(source, shown=True):
        tokenizer = tiny("gemma3").processor.tokenizer
        windows = calibration_windows(tokenizer, [str(source)], 1, 4096, 0, pictures=table if shown else None)
        return table.plain(windows.tokens)[0].tolist(), table.digests(windows.tokens), " ".join(windows.warnings)

    return read


def jsonl(folder, *rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def turns(content, answer=ANSWER):
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


def with_part(**part):
    return {"messages": turns([part, {"type": "text", "text": QUESTION}], [{"type": "text", "text": ANSWER}])}


def in_parquet(folder, row):
    parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "rows.parquet")
    return folder / "rows.parquet"


def in_csv(folder, picture):
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "question", "answer"], [picture, QUESTION, ANSWER]])
    return folder / "rows.csv"


def captions(folder):
    (folder / "images" / "red.txt").write_text(ANSWER + "\n")
    return folder


def elsewhere(folder):
    (folder / "rows").mkdir()
    return f"{jsonl(folder / 'rows', {'image': 'red.png', 'text': ANSWER})},pictures={folder / 'images'}"


LLAVA = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
BYTES = {"bytes": RED.data, "path": None}
STORED = {
    "llava": lambda at: jsonl(at, {"id": 1, "image": "red.png", "conversations": LLAVA}),
    "wrapped": lambda at: jsonl(at, {"data": [{"image": "red.png", "conversations": LLAVA}]}, name="rows.json"),
    "images": lambda at: jsonl(at, {"messages": turns(f"<image>{QUESTION}"), "images": ["images/red.png"]}),
    "absolute": lambda at: jsonl(at, {"messages": turns(QUESTION), "images": [str(at / "images/red.png")]}),
    "part": lambda at: jsonl(at, with_part(type="image", image="images\\red.png")),
    "untyped part": lambda at: jsonl(at, with_part(image="images/red.png")),
    "openai": lambda at: jsonl(at, with_part(type="image_url", image_url={"url": RED.data_url})),
    "trl": lambda at: in_parquet(at, with_part(type="image", text=None) | {"images": [BYTES]}),
    "cauldron": lambda at: in_parquet(at, {"images": [BYTES], "texts": [{"user": QUESTION, "assistant": ANSWER}]}),
    "caption": lambda at: in_parquet(at, {"image": BYTES, "caption": ANSWER}),
    "csv": lambda at: in_csv(at, "['images/red.png']"),
    "base64": lambda at: in_csv(at, base64.b64encode(RED.data).decode()),
    "image folder": lambda at: jsonl(at / "images", {"file_name": "red.png", "text": ANSWER}).parents[1],
    "captions": captions,
    "elsewhere": elsewhere,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data" / "images").mkdir(parents=True)
    (tmp_path / "data" / "images" / "red.png").write_bytes(RED.data)
    return tmp_path / "data"


@pytest.mark.parametrize("case", STORED)
def test_pictures_are_read_as_people_store_them(tiny, read, folder, case):
    source = STORED[case](folder)
    check_texts([str(source)], 4096, str(source))
    tokens, digests, warnings = read(source)
    assert tokens == tiny("gemma3").inputs(chat(RED), add_generation_prompt=False)["input_ids"][0].tolist()
    assert digests == [RED.digest]
    assert "left out" not in warnings


def test_a_question_alone_is_asked_and_not_taken_for_a_caption(tiny, read, folder):
    tokens, _, _ = read(jsonl(folder, {"image": "red.png", "question": "Which colour?", "answer": None}))
    assert tokens == tiny("gemma3").inputs([asking(RED, "Which colour?")])["input_ids"][0].tolist()


def test_a_model_for_text_reads_the_text_alone(read, folder):
    tokens, _, warnings = read(jsonl(folder, {"image": "red.png", "text": ANSWER * 2}), shown=False)
    assert tokens == read(jsonl(folder, {"text": ANSWER * 2}), shown=False)[0]
    assert "are not used: 'image'" in warnings
    with pytest.raises(QuantUIError, match="The model takes only text"):
        read(folder / "images", shown=False)


@pytest.mark.parametrize(
    ("named", "fault"),
    [
        ("../outside.png", "is no file in"),
        ("OUTSIDE", "is no file in"),
        ("https://example.invalid/a.png", "never fetched"),
        ("cut.png", "damaged"),
    ],
)
def test_a_picture_that_cannot_be_had_is_left_out_with_its_cause(read, folder, named, fault):
    (outside := folder.parent / "outside.png").write_bytes(BLUE.data)
    (folder / "cut.png").write_bytes(BLUE.data[:-40])
    rows = ({"image": each, "text": ANSWER} for each in (named.replace("OUTSIDE", str(outside)), "red.png"))
    _, digests, warnings = read(jsonl(folder, *rows))
    assert digests == [RED.digest]
    assert "used without their pictures" in warnings
    assert fault in warnings


@pytest.mark.parametrize("place", ["uploads/a", "visitor-uploads/a", "jobs/a/upload-1"])
def test_an_upload_names_no_file(read, folder, monkeypatch, place):
    monkeypatch.setenv("QUANTUI_HOME", str(folder.parent / "home"))
    (upload := home() / place).mkdir(parents=True)
    (upload / "red.png").write_bytes(RED.data)
    rows = [{"image": each, "text": ANSWER} for each in ("red.png", str(folder / "images/red.png"), BLUE.data_url)]
    for settings in ("", f",pictures={folder / 'images'}"):
        _, digests, warnings = read(f"{jsonl(upload, *rows)}{settings}")
        assert digests == [BLUE.digest]
        assert "may not name this machine's files" in warnings


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "family", ["gemma3", *(pytest.param(each, marks=SLOW) for each in ("idefics3", "gemma4", "qwen3_5", "qwen2_vl"))]
)
def test_a_score_is_that_of_transformers_on_the_words_after_each_picture(tiny, tmp_path, family):
    chats, reference = [chat(RED), chat(drawn("blue", (32, 64)), "It is blue.")], tiny(family)
    rows = ({"image": each[0]["content"][0]["image"].data_url, "text": each[1]["content"]} for each in chats)
    source, losses = jsonl(tmp_path, *rows), []
    for messages in chats:
        ids = reference.inputs(messages, add_generation_prompt=False)["input_ids"][0]
        first = int((ids == reference.model.config.image_token_id).nonzero().max()) + 2
        logits = reference.logits(messages, add_generation_prompt=False)
        losses += torch.nn.functional.cross_entropy(logits[first - 1 : -1], ids[first:], reduction="none").tolist()
    for backend in (None, "auto"):
        report = quantui.evaluate(reference.folder, reference.folder, text=source, backend=backend)
        assert report.tokens == len(losses)
        assert report.source_ppl == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
        assert report.kl < 1e-5


@pytest.mark.parametrize("family", ["gemma3", *(pytest.param(each, marks=SLOW) for each in ("gemma4", "qwen3_5_moe"))])
def test_a_job_calibrates_on_pictures_and_notices_when_one_changes(tiny, folder, tmp_path, monkeypatch, family):
    runs, run = [], Tower._run
    monkeypatch.setattr(Tower, "_run", lambda tower, picture: runs.append(picture) or run(tower, picture))
    source = jsonl(folder, *[{"image": "red.png", "text": ANSWER}] * 4)
    scoring = jsonl(tmp_path, *({"image": each.data_url, "text": ANSWER} for each in (RED, BLUE)))
    options = {"method": "gptq", "group_size": 32, "calibration": [str(source)], "samples": 2, "length": 64}
    quantize = functools.partial(quantui.quantize, tiny(family).folder, **options)

    def interrupt(progress):
        if progress.stage == "Quantizing" and progress.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(tmp_path / "out", on_progress=interrupt)
    (folder / "images" / "red.png").write_bytes(BLUE.data)
    with pytest.raises(QuantUIError, match="other calibration text or pictures"):
        quantize(tmp_path / "out")
    other = quantize(tmp_path / "other", report=False)
    (folder / "images" / "red.png").write_bytes(RED.data)
    result = quantize(tmp_path / "out", report_text=str(scoring))

    assert result.resumed_blocks
    assert runs == [RED, BLUE, BLUE]  # The first attempt's, the other job's, and the one that was scored.
    assert [warning for warning in result.warnings if "pictures that calibration saw" in warning]
    assert 0 < result.report.kl < 1
    weights = [next(each.output.glob("*.safetensors")).read_bytes() for each in (result, other)]
    assert weights[0] != weights[1]
