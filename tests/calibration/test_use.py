"""What plans, jobs and scores make of users' files, through the public functions."""

import json
import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.calibration.text import held_out_text
from quantui.calibration.windows import calibration_windows
from quantui.core.errors import QuantUIError
from quantui.evaluation.score import scoring_text
from tests.tiny_models import CHAT_TEMPLATE, byte_tokenizer

QUICK = {"effort": "fast", "samples": 4, "length": 256}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOL_CHAT = [
    {"role": "user", "content": "Is it raining in Oslo, or can I leave my coat at home?"},
    {"role": "assistant", "content": "", "reasoning_content": "I should look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "rain"},
]
TOOL_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.reasoning_content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}" + CHAT_TEMPLATE
)


def sentences(seed, count, words=12):
    rng, vocabulary = random.Random(seed), sorted(set(filter(str.isalpha, held_out_text().split())))
    return [" ".join(rng.choices(vocabulary, k=words)) + "." for _ in range(count)]


def scored(source, count, length, calibration=()):
    tokenizer = byte_tokenizer()
    seen = calibration_windows(tokenizer, calibration, 1, 4096, 0).seen if calibration else None
    text = scoring_text(tokenizer, source, count, length, seen)
    return tokenizer.decode(text.windows.flatten()), text.warnings


def test_a_job_calibrates_on_the_documents_and_names_the_description(tiny_model, save, tmp_path):
    source = save("a.json", json.dumps({"description": "My texts", "documents": sentences(0, 500)}))
    unused = f"These fields of {source} are not used: 'description'."
    assert unused in quantui.plan(tiny_model(), calibration=source).notes
    result = quantui.quantize(tiny_model(), tmp_path / "out", calibration=source, report=False, **QUICK)
    assert (result.calibration_tokens, result.warnings) == (1024, [unused])


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, CHAT_TEMPLATE])
def test_tools_calls_and_reasoning_are_used_as_transformers_does_or_named(save, template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    as_openai_writes = json.dumps(TOOL_CHAT).replace('{"city": "Oslo"}', json.dumps('{"city": "Oslo"}'))
    source = save("a.jsonl", [{"messages": json.loads(as_openai_writes), "tools": json.dumps(TOOLS)}])
    windows = calibration_windows(tokenizer, [source], 1, 512, 0)
    assert windows.tokens.tolist() == [tokenizer.apply_chat_template(TOOL_CHAT, tools=TOOLS)["input_ids"]]
    named = f"These fields of {source} are not used: 'tools', 'messages.reasoning_content', 'messages.tool_calls'."
    assert windows.warnings[:-1] == ([named] if template == CHAT_TEMPLATE else [])


def test_the_plan_refuses_texts_that_the_job_would(tiny_model, save):
    rows, notes = save("a.jsonl", [{"text": "Just this", "body": "word " * 500}]), save("a.txt", "word " * 99)
    for options, words in (
        ({"calibration": rows}, "too short: .*a.jsonl gives about 2 tokens. .* not used: 'body'"),
        ({"report_text": "nope.txt"}, "no scoring file"),
        ({"report_text": save("b.txt", "Hi\n")}, "too short to score"),
        ({"calibration": notes, "report_text": notes}, "overlaps the calibration text"),
    ):
        with pytest.raises(QuantUIError, match=words):
            quantui.plan(tiny_model(), **options)
    assert quantui.plan(tiny_model(), calibration=f"{rows},column=body", report_text=f"{notes},column=body").fits


def test_few_tokens_stop_calibration_however_many_letters_they_have(tokenizer, save):
    with pytest.raises(QuantUIError, match=r"too short: .* gives 20 tokens"):
        calibration_windows(tokenizer, [save("a.txt", " international" * 20)], 32, 512, 0)


def test_a_job_and_a_later_eval_score_only_what_calibration_did_not_see(tiny_model, save, tmp_path):
    text = "\n".join(sentences(1, 60))
    source, copy, start = save("a.txt", text), save("copy.txt", text), save("start.txt", text[:1000])
    with pytest.raises(QuantUIError, match="overlaps the calibration text"):
        quantui.quantize(tiny_model(), tmp_path / "none", calibration=source, report_text=start, **QUICK)
    result = quantui.quantize(tiny_model(), tmp_path / "out", calibration=source, report_text=copy, **QUICK)
    assert any("overlaps the calibration text and was not scored" in warning for warning in result.warnings)
    assert result.report.tokens <= len(text) - 1024 + 100
    shutil.move(source, tmp_path / "moved.txt")
    assert quantui.evaluate(result.output, text=copy, windows=8, length=512).kl == pytest.approx(result.report.kl)
    with pytest.raises(QuantUIError, match="overlaps the calibration text"):
        quantui.evaluate(result.output, text=start)


@pytest.mark.parametrize(
    "row",
    [lambda text: {"text": text}, lambda text: {"system": "Answer well. " * 9, "prompt": text, "response": "Yes"}],
    ids=["text", "chat"],
)
def test_short_rows_that_calibration_saw_are_left_out_in_any_order(save, row):
    old, new = sentences(2, 8, words=5), sentences(3, 8, words=5)
    mixed = random.Random(0).sample(old + new, 16)
    text, warnings = scored(save("b.jsonl", [*map(row, mixed)]), 1, 4096, [save("a.jsonl", [*map(row, old)])])
    assert [each for each in mixed if each in text] == [each for each in mixed if each in new]
    assert "overlaps the calibration" in warnings[-1]


def test_text_wrapped_another_way_is_still_seen(save):
    text = " ".join(sentences(4, 15))
    with pytest.raises(QuantUIError, match="overlaps"):
        scored(save("b.txt", text.replace(" ", "\n")), 4, 64, [save("a.csv", f"text\n{text}")])


@pytest.mark.parametrize(("english", "chinese"), [(5000, 5000), (40, 4)])
def test_every_file_of_a_folder_is_calibrated_and_scored_on(save, tmp_path, english, chinese):
    save("texts/en.txt", "Plain words. " * english)
    save("texts/zh.txt", "量化模型很小。" * chinese)
    tokenizer, folder = byte_tokenizer(), str(tmp_path / "texts")
    calibrated = tokenizer.decode(calibration_windows(tokenizer, [folder], 4, 128, 0).tokens.flatten())
    for text in (calibrated, scored(folder, 8, 512)[0]):
        assert "Plain words" in text
        assert "量化模型" in text


@pytest.mark.parametrize(("name", "lines"), [("a.txt", 40), ("a.csv", 2000)])
def test_the_end_of_a_sorted_file_is_scored_too(save, name, lines):
    content = "text\n" + "Some plain English words.\n" * lines + "量化模型很小，很快。\n" * (lines * 2 // 3)
    assert "量化" in scored(save(name, content), 8, 128)[0]


@torch.no_grad()
def test_chat_rows_are_scored_in_the_models_template(tiny_model, tiny_quantized, save):
    chat = [{"role": "user", "content": "What is a quark?"}, {"role": "assistant", "content": "A small particle."}]
    ids = torch.tensor([AutoTokenizer.from_pretrained(tiny_model()).apply_chat_template(chat)["input_ids"] * 3])
    loss = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)(ids, labels=ids).loss
    report = quantui.evaluate(tiny_quantized(), text=save("a.jsonl", [{"messages": chat}] * 3))
    assert (report.tokens, report.source_ppl) == (ids.numel(), pytest.approx(float(loss.exp()), rel=1e-4))


def test_lines_that_calibration_saw_are_left_out_of_a_text_and_long_rows_leave_no_scraps(save):
    lines = sentences(5, 24, words=8)
    text, _ = scored(save("all.txt", "\n".join(lines)), 1, 4096, [save("half.txt", "\n".join(lines[::2]) + "\n")])
    assert text.splitlines() == lines[1::2]
    rows = save("rows.jsonl", [{"text": each} for each in sentences(6, 4, words=60)] * 200)
    with pytest.raises(QuantUIError, match="overlaps"):
        scored(rows, 8, 512, [rows])


def test_the_built_in_calibration_takes_nothing_from_the_built_in_report(tokenizer):
    seen = calibration_windows(tokenizer, [], 512, 512, 0).seen
    assert seen.without(held_out_text()) == held_out_text()
