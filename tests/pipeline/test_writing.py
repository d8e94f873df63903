import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from quantui.backends.cache_folder import cache_folder
from quantui.backends.opening import open_decoder
from quantui.core.tracker import MEASURING, WRITING
from quantui.formats.destination import PARTIAL
from quantui.formats.reader import Checkpoint
from quantui.methods.recipe import Recipe
from quantui.pipeline import job, writing
from quantui.planning import plan as planner
from quantui.planning.writing import Writing
from quantui.results.record import read_record
from tests.pipeline.test_resume import QUICK, contents, stop_at

BEST = QUICK | {"effort": "best"}


@pytest.fixture
def calibrated_on(monkeypatch):
    """The windows of each block loop."""
    seen, loop = [], job.BlockLoop
    monkeypatch.setattr(job, "BlockLoop", lambda own, windows, *rest: seen.append(windows) or loop(own, windows, *rest))
    return seen


@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({}, 160),
        ({"samples": 2}, 10),
        ({"samples": 100}, 92),
        ({"samples": 128, "length": 2048}, 0),
        ({"effort": "balanced"}, 0),
        ({"method": "awq"}, 0),
        ({"method": "rtn", "target_size": 10**9}, 0),
    ],
)
def test_only_gptq_at_best_writes_and_only_where_text_is_short(options, windows):
    assert Recipe(**{"effort": "best"} | options).written_windows == windows


def test_cold_writing_is_what_transformers_would_write(tiny_model, monkeypatch):
    monkeypatch.setattr(writing, "_COOLEST", 1e-4)
    monkeypatch.setattr(writing, "_HOTTEST", 1e-4)
    monkeypatch.setattr(writing, "PROMPT_CHUNK", 4)
    decoder = open_decoder(Checkpoint.open(tiny_model()), "auto", 24, 1)[1]
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)
    for size in (10, 1):
        prompts = torch.randint(200, (3, size), generator=torch.Generator().manual_seed(0))
        text = writing.continued(decoder, prompts, 24, 0)
        assert text.shape == (3, 24)
        assert torch.equal(text[:, :size], prompts)
        logits = model(text).logits[:, size - 1 : -1].detach()
        shortfall = logits.amax(-1) - logits.gather(2, text[:, size:, None])[..., 0]
        assert shortfall.max() < 0.05 * logits.std()


def test_prompts_come_from_the_given_text_and_the_built_in_one(tiny_model):
    given = torch.arange(10_000, 10_128).view(2, 64)
    prompts = writing.choose_prompts(Checkpoint.open(tiny_model()).tokenizer(), given, 6, 0)
    assert prompts.shape == (6, 8)
    assert prompts[:4, 0].tolist() == [10_000, 10_064] * 2
    assert prompts[:4, 1:].diff().eq(1).all()
    assert prompts[4:].max() < 10_000


def test_writing_is_recorded_and_resumes_to_the_same_files(tiny_model, tmp_path, monkeypatch, calibrated_on):
    monkeypatch.setenv("QUANTUI_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(writing, "windows_at_once", lambda length: 2)
    whole = quantui.quantize(tiny_model(), tmp_path / "whole", **BEST)
    assert calibrated_on[0].shape == (12, 32)
    assert len(calibrated_on[0].unique(dim=0)) == 12
    assert "64 tokens of the built-in text, and 320 that the original wrote" in (whole.output / "README.md").read_text()
    assert not cache_folder().exists()

    stop_at(WRITING, 8, tiny_model(), tmp_path / "broken", **BEST)
    batches, write = [], writing.continued
    monkeypatch.setattr(writing, "continued", lambda *own: batches.append(1) or write(*own))
    quantui.quantize(tiny_model(), tmp_path / "broken", **BEST)
    assert len(batches) == 1
    assert contents(tmp_path / "broken") == contents(whole.output)


def test_with_less_memory_a_job_goes_on_with_what_was_written(tiny_model, tmp_path, monkeypatch, calibrated_on):
    monkeypatch.setattr(writing, "windows_at_once", lambda length: 2)
    stop_at(WRITING, 4, tiny_model(), tmp_path, **BEST)
    with monkeypatch.context() as patch:
        patch.setattr("quantui.planning.writing.running_bytes", lambda *own: 10**15)
        stop_at(MEASURING, 2, tiny_model(), tmp_path, **BEST)
    result = quantui.quantize(tiny_model(), tmp_path, **BEST)
    assert [len(each) for each in calibrated_on] == [6, 6]
    assert read_record(tmp_path).written_tokens == 4 * 32
    assert any("cannot write more" in warning for warning in result.warnings)


def test_a_short_text_is_not_swamped_by_writing(tiny_model, tmp_path, calibrated_on):
    (text := tmp_path / "short.txt").write_text("A short text to calibrate on, and no more than that. " * 6)
    result = quantui.quantize(tiny_model(), tmp_path / "out", **BEST | {"samples": 64, "calibration": text})
    assert result.calibration_tokens < 32 * 32
    assert calibrated_on[0].numel() == 6 * result.calibration_tokens


def test_a_job_begun_without_writing_goes_on_without(tiny_model, tmp_path, monkeypatch, calibrated_on):
    with monkeypatch.context() as patch:
        patch.setattr(planner, "plan_writing", lambda *own: Writing())
        stop_at(MEASURING, 2, tiny_model(), tmp_path, **BEST)
    assert (tmp_path / PARTIAL).exists()
    quantui.quantize(tiny_model(), tmp_path, **BEST)
    assert [len(each) for each in calibrated_on] == [2, 2]


def test_an_original_that_does_not_fit_in_memory_writes_nothing_and_says_so(tiny_model, tmp_path, monkeypatch):
    roomy = quantui.plan(tiny_model(), **BEST)
    monkeypatch.setattr("quantui.planning.writing.running_bytes", lambda *own: 10**15)
    tight = quantui.plan(tiny_model(), **BEST)
    [note] = (note for note in tight.notes if "cannot write more calibration text" in note)
    assert "more memory" in note
    assert note not in roomy.notes
    assert tight.can_quantize
    assert note in quantui.quantize(tiny_model(), tmp_path, **BEST).warnings
