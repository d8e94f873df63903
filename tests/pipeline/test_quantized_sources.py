import pytest
import torch

import quantui
from quantui.formats.reader import Checkpoint
from quantui.results.record import read_record
from tests.formats import by_hand

QUICK = {"samples": 4, "length": 128, "report": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}


@pytest.mark.parametrize(
    ("symmetric", "options"),
    [(True, {"format": "gptq"}), (True, {"format": "gguf"}), (False, {"asymmetric": True}), (True, {"group_size": 32})],
)
def test_where_only_the_format_differs_the_weights_are_kept(tiny_model, tmp_path, symmetric, options):
    source = tmp_path / "awq"
    weights = by_hand.save_random(tiny_model("qwen2"), source, AWQ, "gemm", group_size=64, symmetric=symmetric)
    plan = quantui.plan(source, **options)
    result = quantui.quantize(source, tmp_path / "out", samples=2, length=64, **options)
    assert (result.calibration_tokens, result.report, read_record(result.output).warnings) == (0, None, result.warnings)
    assert "converted exactly" in result.warnings[0]
    assert all(torch.equal(Checkpoint.open(result.output).dense(name), weight) for name, weight in weights.items())
    assert plan.output_bytes == pytest.approx(result.size_bytes, rel=0.01)
    assert plan.parameters == quantui.plan(tiny_model("qwen2")).parameters
    assert any("already quantized" in note for note in plan.notes)


@pytest.mark.parametrize(
    "save",
    [
        lambda source, folder: by_hand.save_random(source, folder, AWQ, "gemm", group_size=64),
        lambda source, folder: by_hand.save_random(source, folder, GPTQ, "gptq", symmetric=True, order="columns"),
        by_hand.save_fp8,
    ],
    ids=["asymmetric", "activation order", "fp8"],
)
def test_anything_else_is_quantized_as_its_values_would_be(tiny_model, tmp_path, save):
    weights = save(tiny_model("qwen2"), tmp_path / "source")
    dense = by_hand.save_dense(tiny_model("qwen2"), tmp_path / "dense", weights)
    plan = quantui.plan(tmp_path / "source")
    result = quantui.quantize(tmp_path / "source", tmp_path / "out", **QUICK)
    assert ["float original would give a better result" in warning for warning in result.warnings] == [True]
    assert plan.output_bytes == pytest.approx(result.size_bytes, rel=0.01)
    expected = quantui.quantize(dense, tmp_path / "expected", group_size=plan.scheme.group_size, **QUICK).output
    found, wanted = Checkpoint.open(result.output), Checkpoint.open(expected)
    assert found.tensors.keys() == wanted.tensors.keys()
    assert all(torch.equal(found.tensor(name), wanted.tensor(name)) for name in wanted.tensors)


def test_a_gguf_result_is_a_source_too(tiny_quantized, tmp_path):
    source = quantui.convert(tiny_quantized(), tmp_path / "gguf", format="gguf").output
    plan = quantui.plan(source, bits=8)
    result = quantui.quantize(source, tmp_path / "out", method="awq", bits=8, **QUICK | {"report": True})
    assert result.report.kl < 1e-3
    assert plan.output_bytes == pytest.approx(result.size_bytes, rel=0.01)
