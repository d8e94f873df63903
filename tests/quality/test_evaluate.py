import codecs
import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.calibration.text import held_out_text
from quantui.errors import QuantUIError
from quantui.quality.record import read_record


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(held_out_text()[:4000], encoding="utf-8")
    return path


@torch.no_grad()
def test_scores_equal_those_of_whole_models_in_transformers(tiny_model, tiny_quantized, text):
    source, result = tiny_model("qwen3"), tiny_quantized("qwen3")
    ids = AutoTokenizer.from_pretrained(source)(text.read_text(encoding="utf-8")).input_ids
    assert len(ids) // 300 == 14
    windows = torch.tensor([ids[start : start + 300] for start in (0, 1200, 2400)])
    want, got = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(windows, labels=windows)
        for folder in (source, result)
    )
    expected, found = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (want, got))

    report = quantui.evaluate(result, source, text=text, windows=3, length=300)
    assert report.kl == pytest.approx(float(torch.distributions.kl_divergence(expected, found).mean()), rel=1e-3)
    assert report.top1 == pytest.approx(float((expected.mode == found.mode).float().mean()), abs=0.003)
    assert (report.source_ppl, report.ppl) == pytest.approx((math.exp(want.loss), math.exp(got.loss)), rel=1e-4)
    assert (report.tokens, report.text) == (900, "text.txt")


def test_a_model_is_no_distance_from_itself(tiny_model):
    report = quantui.evaluate(tiny_model(), tiny_model(), windows=2, length=64)
    assert (report.kl, report.top1, report.ppl) == (0, 1, report.source_ppl)


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_backend_scores_close_to_float32(tiny_quantized, backend):
    options = {"windows": 2, "length": 300}
    expected = quantui.evaluate(tiny_quantized(), **options).kl
    assert quantui.evaluate(tiny_quantized(), backend=backend, **options).kl == pytest.approx(expected, rel=0.15)


def test_a_text_saved_on_windows_scores_the_same(tiny_quantized, text):
    clean = quantui.evaluate(tiny_quantized(), text=text, windows=2)
    text.write_bytes(codecs.BOM_UTF8 + text.read_text(encoding="utf-8").replace("\n", "\r\n").encode())
    assert quantui.evaluate(tiny_quantized(), text=text, windows=2) == clean


def test_a_short_text_is_scored_whole(tiny_quantized, text):
    text.write_text("Only a few words.")
    assert quantui.evaluate(tiny_quantized(), text=text).tokens == 17
    text.write_text("a")
    with pytest.raises(QuantUIError, match="too short"):
        quantui.evaluate(tiny_quantized(), text=text)


def test_the_source_must_be_known_and_must_match(tiny_model, tiny_quantized):
    with pytest.raises(QuantUIError, match="--source"):
        quantui.evaluate(tiny_model())
    with pytest.raises(QuantUIError, match="different vocabularies"):
        quantui.evaluate(tiny_quantized(), tiny_model(vocab_size=300))


def test_a_record_of_version_1_still_opens(tiny_quantized, tmp_path):
    stored = json.loads((tiny_quantized() / "quantui.json").read_text())
    del stored["recipe"]["format"]
    (tmp_path / "quantui.json").write_text(json.dumps(stored | {"version": 1}))
    assert read_record(tmp_path) == read_record(tiny_quantized())


@pytest.mark.parametrize(("change", "message"), [({"version": 99}, "Upgrade QuantUI"), ({"scheme": 4}, "is damaged")])
def test_a_record_that_cannot_be_read_says_why(tiny_quantized, tmp_path, change, message):
    stored = json.loads((tiny_quantized() / "quantui.json").read_text())
    (tmp_path / "quantui.json").write_text(json.dumps(stored | change))
    with pytest.raises(QuantUIError, match=message):
        read_record(tmp_path)
