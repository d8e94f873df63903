import json
import shutil
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.cli.compare import in_words
from quantui.cli.main import main
from quantui.core.errors import QuantUIError
from quantui.engine.model import Model
from quantui.engine.reply import Reply, ToolCall
from quantui.evaluation import compare as contest
from quantui.evaluation import entrants
from quantui.evaluation.answers import answer_rows, mark
from quantui.evaluation.score import Original
from quantui.evaluation.task import TaskRow, read_task
from quantui.jobs.comparing import located
from tests.engine.scripted import VOCAB, Scripted
from tests.picture_models import PictureModel, asking, drawn
from tests.tiny_models import CHAT_TEMPLATE

SHORT = {"windows": 2, "length": 64}
TOKENS = 6


@pytest.fixture(scope="module")
def task(tiny_model, tmp_path_factory):
    """Eight rows expect what transformers has the original say, and two expect something else."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("llama"))
    model, rows = AutoModelForCausalLM.from_pretrained(tiny_model("llama"), dtype=torch.float32), []
    for number in range(16):
        prompt = f"{number} " * (3 * number + 1) + "and?"
        turn = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        said = model.generate(**given, max_new_tokens=TOKENS, do_sample=False)[0, given["input_ids"].shape[1] :]
        if text := tokenizer.decode(said, skip_special_tokens=True).rstrip("\ufffd"):  # It ends on a whole character.
            rows.append({"prompt": prompt, "expected": text, "match": "exact"})
    rows[8:] = [{"prompt": f"Capital {number}?", "expected": "Ulaanbaatar"} for number in range(2)]
    file = tmp_path_factory.mktemp("task") / "task.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def run(*arguments):
    return main(["compare", *map(str, arguments), "--windows", "2", "--length", "64"])


def test_json_gives_each_model_in_order_beside_the_original(tiny_model, tiny_quantized, task, scratch_home, capsys):
    shutil.copytree(tiny_quantized(bits=2), scratch_home / "models" / "listed")
    assert run("listed", tiny_model("llama"), tiny_quantized(), "--task", task, "--max-tokens", TOKENS, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    (coarse, same, fine), original = found["models"], found["original"]

    assert [each["name"] for each in found["models"]] == ["listed", tiny_model("llama").name, tiny_quantized().name]
    assert (original["model"], original["task_score"], same["task_score"]) == (str(tiny_model("llama")), 0.8, 0.8)
    assert same["kl"] == pytest.approx(0, abs=1e-6) and same["flipped"] == []
    for each, bits in ((coarse, 2), (fine, 4)):
        assert each["kl"] == pytest.approx(quantui.evaluate(tiny_quantized(bits=bits), **SHORT).kl, rel=1e-6)
        assert each["size_bytes"] == (tiny_quantized(bits=bits) / "model.safetensors").stat().st_size
        assert each["tokens_per_second"] > 0 and each["fits"]

    lost = coarse["against_original"]["lost"]
    assert 0 < lost == len(coarse["flipped"]) and coarse["task_score"] == pytest.approx(0.8 - lost / 10)
    flip = coarse["flipped"][0]
    alone = quantui.load(tiny_quantized(bits=2)).chat(flip["prompt"], temperature=0, max_tokens=TOKENS)
    assert flip["answer"] == alone.text.strip() != flip["original_answer"] == flip["expected"]
    assert len(found["between_models"]) == 3
    assert original["cut_off"] == 10 and "10 from the original" in found["warnings"][-1]


def test_the_original_runs_once_and_one_model_is_loaded_at_a_time(tiny_quantized, monkeypatch):
    blocks, decoders = [], []
    run_block, open_model = Original.run_block, contest.open_model

    def opening(*arguments, **options):
        assert not any(each() for each in decoders)
        opened = open_model(*arguments, **options)
        decoders.append(weakref.ref(opened[1]))
        return opened

    monkeypatch.setattr(Original, "run_block", lambda self, index: blocks.append(index) or run_block(self, index))
    monkeypatch.setattr(contest, "open_model", opening)
    found = quantui.compare([tiny_quantized(), tiny_quantized()], **SHORT)
    assert (blocks, len(decoders)) == ([0, 1], 3)
    assert [(each.error, each.task_score) for each in found.everyone] == [(None, None)] * 3
    assert found.models[0].kl == found.models[1].kl and found.models[0].name != found.models[1].name
    assert "Task" not in in_words(found)


def test_a_late_failure_keeps_the_other_figures(tiny_model, tiny_quantized, model_copy, task, capsys):
    broken = model_copy(edit=lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    assert run(broken, tiny_quantized(bits=2), "--task", task, "--max-tokens", TOKENS) == 1
    out, err = capsys.readouterr()
    assert f"Error: Measuring {broken.name} failed." in err
    assert f"{quantui.evaluate(tiny_quantized(bits=2), **SHORT).kl:.4f}" in out
    assert "80.0% (49.0% to 94.3%)" in out and "Rows that tiny-llama-2bit lost:\n  line " in out


def test_a_model_too_large_to_run_still_has_its_kl(tiny_quantized, task, monkeypatch):
    monkeypatch.setattr(contest, "available_memory", lambda: 600_000)
    found = quantui.compare(tiny_quantized(), task=task, max_tokens=1, **SHORT)
    assert (found.original.fits, found.original.task_score, found.against_original) == (False, None, [])
    assert found.models[0].kl > 0 and found.models[0].answers
    assert "Running the original takes" in found.warnings[0]


def test_what_can_be_refused_is_refused_before_any_work(tiny_model, tiny_quantized, model_copy, tmp_path, monkeypatch):
    reversed_vocabulary = model_copy()
    spelling = json.loads((file := reversed_vocabulary / "tokenizer.json").read_text())
    words = list(spelling["model"]["vocab"])
    spelling["model"]["vocab"] = {word: index for index, word in enumerate([*words[:3], *words[:2:-1]])}
    file.write_text(json.dumps(spelling))
    (long := tmp_path / "long.csv").write_text(f"prompt,expected\nHi,x\n{'word ' * 1000},x\n")
    (empty := tmp_path / "empty.csv").write_text("prompt,expected\nHi there,\n")
    monkeypatch.setattr(contest, "fetch", lambda *_: pytest.fail("Weights were asked for."))
    monkeypatch.setattr(entrants, "find_spec", lambda name: None)

    for models, options, message in (
        ([], {}, "No model is chosen"),
        ([tiny_quantized(), tmp_path / "gone.gguf"], {}, "There is no file"),
        ([tiny_model("llama")], {}, "Name the original with --source"),
        ([tiny_quantized(), tiny_quantized("qwen2")], {}, "made from different originals"),
        ([tiny_quantized(), reversed_vocabulary], {}, "different vocabularies"),
        ([tiny_quantized()], {"task": empty}, "line 2, has nothing in expected"),
        ([tiny_quantized()], {"task": long}, "cannot take line 3 of the task.*4,096 tokens"),
        ([tiny_quantized()], {"lm_eval": "arc_easy"}, r"pip install 'quantui-app\[eval\]'"),
    ):
        with pytest.raises(QuantUIError, match=message):
            quantui.compare(models, **options)


def test_a_result_of_several_sizes_gives_each_or_the_one_named(tiny_model, scratch_home):
    output = scratch_home / "models" / "both"
    main(
        [
            "quantize",
            str(tiny_model("llama")),
            "-o",
            str(output),
            "--method",
            "rtn",
            "--no-report",
            "--gguf-type",
            "Q4_0,Q8_0",
        ]
    )
    assert [name for name, _ in located("both")] == ["both:Q8_0", "both:Q4_0"]
    small, large = quantui.compare(["both:q4_0", f"{output}:Q8_0"], **SHORT).models
    assert small.kl > large.kl > 0 and small.size_bytes < large.size_bytes


@pytest.mark.parametrize(
    ("match", "expected", "said", "passes"),
    [
        ("contains", ["Paris"], {"text": "Lyon", "reasoning": "Paris or Lyon?"}, False),
        ("contains", ["Paris"], {"text": "Paris, which", "finish_reason": "length"}, True),
        ("tool", [], {"reasoning": "Let me", "finish_reason": "length"}, False),
        ("tool", [{"name": "time"}], {"tool_calls": [ToolCall("1", "time", "{}")]}, True),
    ],
)
def test_only_the_answer_is_marked(match, expected, said, passes):
    usual = {"text": "", "delta": "", "tokens": [], "finish_reason": "stop", "backend": "", "prompt_tokens": 1}
    reply = Reply(**usual | said, tokens_per_second=1, time_to_first_token=1)
    assert mark(TaskRow("line 1", [], match, expected), reply).passed is passes


def test_a_row_offers_its_own_tools_and_is_marked_by_the_call(tiny_model, tmp_path):
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    rows = [{"prompt": "Wet?", "expected": each, "tools": [{"name": "weather"}]} for each in (call, "none")]
    (file := tmp_path / "calls.json").write_text(json.dumps(rows))
    scripted = Scripted(tiny_model(vocab_size=VOCAB), CHAT_TEMPLATE)
    scripted.decoder.script = scripted.tokenizer.encode(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    answers = answer_rows(Model(scripted.processor, scripted.decoder), read_task(file, "tool").rows, batch=1)
    assert [answer.passed for answer in answers] == [True, False]
    assert answers[1].text == 'weather({"city": "Oslo"})' and "weather" in scripted.prompt


@pytest.mark.slow
def test_a_rows_picture_is_shown_or_else_refused(tiny_quantized, tmp_path):
    folder, pictures = PictureModel(tmp_path / "seeing", "idefics3").folder, [drawn("red"), drawn("blue")]
    rows = [{"prompt": "What is it?", "expected": "x", "image": picture.data_url} for picture in pictures]
    (file := tmp_path / "pictures.json").write_text(json.dumps(rows))
    found = quantui.compare(folder, source=folder, task=file, max_tokens=24, **SHORT)
    said = quantui.load(folder).chat_many(
        [[asking(each, "What is it?")] for each in pictures], temperature=0, max_tokens=24
    )
    assert [answer.text for answer in found.original.answers] == [reply.text.strip() for reply in said]
    assert said[0].text != said[1].text
    with pytest.raises(QuantUIError, match=r"cannot take line 1 of the task.*picture"):
        quantui.compare(tiny_quantized(), task=file)
