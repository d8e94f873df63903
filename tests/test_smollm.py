"""The real model, with little calibration so that it stays quick. benchmarks/quality.py has the full job."""

import pytest

import quantui


def test_on_a_real_model_gptq_beats_awq_beats_rounding(smollm, tmp_path):
    scores = {}
    for method in ("rtn", "awq", "gptq"):
        options = {"method": method, "effort": "fast", "samples": 8, "length": 256, "report": False}
        result = quantui.quantize(smollm, tmp_path / method, **options)
        assert result.size_bytes == pytest.approx(113e6, rel=0.01)
        scores[method] = quantui.evaluate(result.output, windows=6, length=128).kl
    assert scores["awq"] < 0.9 * scores["rtn"]
    assert scores["gptq"] < 0.9 * scores["awq"]
