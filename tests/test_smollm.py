"""Trained weights, with little calibration so that it stays quick. benchmarks/quality.py has the full job."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui


@pytest.mark.parametrize(("blocks", "size"), [(8, 71.6e6), pytest.param(30, 113e6, marks=pytest.mark.slow)])
def test_on_a_real_model_gptq_beats_awq_beats_rounding(smollm, tmp_path, blocks, size):
    source = tmp_path / "first blocks"
    AutoModelForCausalLM.from_pretrained(smollm, num_hidden_layers=blocks).save_pretrained(source)
    AutoTokenizer.from_pretrained(smollm).save_pretrained(source)
    scores = {}
    for method in ("rtn", "awq", "gptq"):
        options = {"method": method, "effort": "fast", "samples": 8, "length": 256, "report": False}
        result = quantui.quantize(source, tmp_path / method, **options)
        assert result.size_bytes == pytest.approx(size, rel=0.01)
        scores[method] = quantui.evaluate(result.output, windows=6, length=128).kl
    assert scores["awq"] < 0.9 * scores["rtn"]
    assert scores["gptq"] < 0.9 * scores["awq"]
