import codecs
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.calibration.text import held_out_text
from quantui.core.errors import QuantUIError
from quantui.results.record import LayerError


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


@torch.no_grad()
def test_layer_errors_and_passages_equal_those_of_whole_models(tiny_model, tiny_quantized, text):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    windows = torch.tensor(tokenizer(text.read_text(encoding="utf-8")).input_ids[:200])[None]
    original, result = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (tiny_model(), tiny_quantized())
    )
    calls = {}
    for block in (*original.model.layers, *result.model.layers):
        block.register_forward_hook(lambda block, *call: calls.setdefault(block, call) and None, with_kwargs=True)
    want, got = (model(windows, use_cache=False).logits[0, :-1].log_softmax(-1) for model in (original, result))

    report = quantui.evaluate(tiny_quantized(), text=text, windows=1, length=200)
    for error, theirs, ours in zip(report.layers, original.model.layers, result.model.layers, strict=True):
        (given,), options, wanted = calls[theirs]
        own = (ours(given, **options) - wanted).norm(dim=-1) / (wanted - given).norm(dim=-1)
        accumulated = (calls[ours][2] - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        assert (error.own, error.accumulated) == pytest.approx((own.mean().item(), accumulated.mean().item()), rel=1e-3)

    kl = (want.exp() * (want - got)).sum(-1)
    at, worst = 7 + int(kl[7:].argmax()), report.passages[0]
    assert (worst.kl, worst.source_chance, worst.chance) == pytest.approx(
        (kl[at].item(), math.exp(want[at].max()), math.exp(got[at].max())), rel=1e-2
    )
    assert tokenizer.decode(windows[0, : at + 1]).endswith(worst.before)
    assert tokenizer.decode(windows[0, at + 1 :]).startswith(worst.after)
    assert (worst.source_choice, worst.choice) == tuple(tokenizer.decode(each[at].argmax()) for each in (want, got))
    assert [each.kl for each in report.passages] == sorted({each.kl for each in report.passages}, reverse=True)


def test_a_model_of_another_depth_is_scored_without_layers(tiny_model):
    report = quantui.evaluate(tiny_model(num_hidden_layers=1), tiny_model(), windows=1, length=32)
    assert report.layers == ()
    assert report.kl > 0


def test_a_model_is_no_distance_from_itself(tiny_model):
    report = quantui.evaluate(tiny_model(), tiny_model(), windows=2, length=64)
    assert (report.kl, report.top1, report.ppl) == (0, 1, report.source_ppl)
    assert (set(report.layers), report.passages) == ({LayerError(0, 0)}, ())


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
