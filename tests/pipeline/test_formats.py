import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AwqConfig, GPTQConfig

import quantui
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.models.families.llama import describe
from quantui.results.record import read_record
from tests.formats import by_hand

QUICK = {"samples": 4, "length": 128, "report": False}
TOKENS = torch.randint(259, (2, 64), generator=torch.Generator().manual_seed(0))
TIED = {"tie_word_embeddings": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def linears(folder):
    checkpoint = Checkpoint.open(folder)
    return {module: checkpoint.dense(module) for module in describe(checkpoint.config).linear_shapes()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def read_by_hand(folder, module):
    """As the config's own labels say to."""
    tensors, settings = load_file(folder / "model.safetensors"), settings_of(folder)
    if settings is None:
        return tensors[f"{module}.weight"].float()
    overrides = (own for pattern, own in settings.get("dynamic", {}).items() if re.match(pattern[2:], module))
    layout = settings.get("checkpoint_format") or settings["version"]
    return by_hand.read_linear(tensors, module, layout, next(overrides, settings)["bits"])


@torch.no_grad()
def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    ("format", "bits"), [("gptq", 2), ("gptq", 3), ("gptq", 4), ("gptq", 8), ("awq", 4), ("float", 4), ("float", 8)]
)
def test_every_format_holds_the_same_weights(tiny_model, tiny_quantized, tmp_path, format, bits, asymmetric):
    source, options = tiny_model("qwen2", **TIED), {"bits": bits, "group_size": 32, "asymmetric": asymmetric}
    default = tiny_quantized("qwen2", **options, **TIED)
    direct = quantui.quantize(source, tmp_path / "direct", method="rtn", format=format, report=False, **options)
    assert direct.size_bytes <= quantui.plan(source, format=format, **options).output_bytes <= 1.01 * direct.size_bytes
    converted = quantui.convert(default, tmp_path / "converted", format=format)
    assert converted.warnings == []
    for folder in (direct.output, converted.output):
        for module, weight in linears(default).items():
            assert torch.equal(read_by_hand(folder, module), weight)
        assert read_record(folder).recipe.format == format
    if format != "float":
        labels = (GPTQConfig if format == "gptq" else AwqConfig).from_dict(settings_of(direct.output))
        assert (labels.bits, labels.group_size) == (bits, 32)
        assert format == "awq" or (labels.sym, labels.format) == (not asymmetric, "gptq_v2" if asymmetric else "gptq")
        back = quantui.convert(direct.output, tmp_path / "back").output
        torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (back, default)), atol=0, rtol=0)
        assert {path.name for path in back.iterdir()} == {path.name for path in default.iterdir()}


def test_a_size_target_in_gptq_uses_what_vllm_loads(tiny_model, tmp_path):
    result = quantui.quantize(tiny_model(), tmp_path, method="rtn", format="gptq", target_size="370kB", **QUICK)
    assert 350_000 < result.size_bytes <= 370_000
    checkpoint, settings = Checkpoint.open(tmp_path), settings_of(tmp_path)
    assert json.loads((tmp_path / "quantize_config.json").read_text()) == settings
    assert {checkpoint.linear(module).scheme.bits for module in linears(tmp_path)} == {4, 8}
    for module, weight in linears(tmp_path).items():
        assert torch.equal(read_by_hand(tmp_path, module), weight)
        fused = re.sub("(gate|up)_proj", "gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", module))
        own = next((own for pattern, own in settings["dynamic"].items() if re.match(pattern[2:], fused)), settings)
        assert own["bits"] == checkpoint.linear(module).scheme.bits
    assert "For QuantUI, vLLM." in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "awq", "bits": 3}, "do not take 3-bit weights. Use 4 bits, or the compressed-tensors"),
        ({"format": "awq", "target_size": "1MB"}, "mixed widths. Give bits in place"),
        ({"format": "float", "target_size": "1MB"}, "mixed widths"),
        ({"format": "gptq", "target_size": "1MB", "asymmetric": True}, "asymmetric mixed widths. Use symmetric"),
        ({"format": "gptq", "target_size": "250kB"}, "even at 4 bits"),
        ({"format": "float", "method": "awq", "keep_basis": True}, "keeping the basis forbids"),
        ({"format": "onnx"}, "Choose one of compressed-tensors, gptq"),
    ],
)
def test_the_plan_refuses_what_nothing_would_load(tiny_model, options, message):
    with pytest.raises(QuantUIError, match=message):
        quantui.plan(tiny_model(), **options)


def test_rows_that_cannot_be_packed_are_refused(tiny_model, tiny_quantized, tmp_path):
    narrow = {"head_dim": 8}
    with pytest.raises(QuantUIError, match="k_proj has 16"):
        quantui.plan(tiny_model(**narrow), format="awq")
    with pytest.raises(QuantUIError, match="k_proj has 16"):
        quantui.convert(tiny_quantized(**narrow), tmp_path, format="gptq")


def test_awq_in_floats_is_scaled_but_unrounded_and_gptq_takes_it(tiny_model, tmp_path):
    source, options = tiny_model("qwen2", dtype=torch.float32), {"method": "awq", **QUICK}
    scaled = quantui.quantize(source, tmp_path / "scaled", format="float", **options)
    assert scaled.size_bytes == pytest.approx(quantui.plan(source, format="float", **options).output_bytes, rel=0.01)
    torch.testing.assert_close(logits(scaled.output), logits(source), atol=1e-3, rtol=0)
    rounded = quantui.quantize(source, tmp_path / "rounded", **options).output
    norms = [Checkpoint.open(each).dense("model.layers.0.input_layernorm") for each in (scaled.output, rounded, source)]
    assert torch.equal(norms[0], norms[1])
    assert not torch.equal(norms[0], norms[2])
    result = quantui.quantize(scaled.output, tmp_path / "gptq", bits=8, **QUICK)
    assert result.warnings == []
    assert (logits(result.output) - logits(source)).norm() < 0.03 * logits(source).norm()


@pytest.mark.parametrize(
    ("options", "format", "message"),
    [
        ({"bits": 8}, "awq", "weights of 8 bits, and the awq format takes 4 bits"),
        ({"order": "columns"}, "compressed-tensors", "activation order"),
    ],
)
def test_an_inexact_conversion_is_refused_and_leaves_nothing(tiny_model, tmp_path, options, format, message):
    by_hand.save_random(tiny_model(), tmp_path / "m", GPTQ | {"bits": options.get("bits", 4)}, "gptq", **options)
    with pytest.raises(QuantUIError, match=message):
        quantui.convert(tmp_path / "m", tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_scales_and_widths_that_a_format_lacks_are_refused(tiny_model, tiny_quantized, tmp_path):
    def encode(module, weight):
        stored = load_file(tiny_quantized() / "model.safetensors")
        parts = {leaf: stored[f"{module}.{leaf}"] for leaf in ("weight_packed", "weight_shape", "weight_scale")}
        return parts | {"weight_scale": parts["weight_scale"].float() / 3}, None

    by_hand.save_encoded(tiny_model(), tmp_path / "fine", settings_of(tiny_quantized()), encode)
    with pytest.raises(QuantUIError, match="fp16 cannot hold"):
        quantui.convert(tmp_path / "fine", tmp_path / "out", format="gptq")
    assert "a loader rounds them" in quantui.convert(tmp_path / "fine", tmp_path / "kept").warnings[0]
    torch.testing.assert_close(linears(tmp_path / "kept"), linears(tmp_path / "fine"), atol=0, rtol=0)

    mixed = quantui.quantize(tiny_model(), tmp_path / "mixed", method="rtn", target_size="310kB", **QUICK).output
    with pytest.raises(QuantUIError, match="No other runtime would load"):
        quantui.convert(mixed, tmp_path / "out", format="gptq")


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq"])
def test_a_linear_left_in_floats_is_labelled(tiny_model, tmp_path, format):
    kept = "model.layers.1.mlp.down_proj"

    def encode(module, weight):
        return module != kept and by_hand.random_linear(weight.shape, "gptq", symmetric=True)

    weights = by_hand.save_encoded(tiny_model(), tmp_path / "m", GPTQ, encode)
    output = quantui.convert(tmp_path / "m", tmp_path / "out", format=format).output
    torch.testing.assert_close(linears(output), linears(tmp_path / "m"), atol=0, rtol=0)
    if format == "compressed-tensors":
        expected = logits(by_hand.save_dense(tiny_model(), tmp_path / "dense", weights))
        torch.testing.assert_close(logits(output), expected, atol=1e-4, rtol=0)
    elif format == "gptq":
        (pattern,) = settings_of(output)["dynamic"]
        assert (pattern[:2], [module for module in linears(output) if re.match(pattern[2:], module)]) == ("-:", [kept])
    else:
        assert settings_of(output)["modules_to_not_convert"] == [kept]


def test_a_hub_model_is_converted_or_refused_before_its_weights(hub, tiny_quantized, tmp_path):
    hub.models["owner/tiny"] = tiny_quantized(bits=8)
    with pytest.raises(QuantUIError, match="takes 4 bits"):
        quantui.convert("owner/tiny", tmp_path / "out", format="awq")
    assert hub.downloads == ["config.json"]
    quantui.convert("owner/tiny", tmp_path / "out", format="gptq")
    torch.testing.assert_close(linears(tmp_path / "out"), linears(tiny_quantized(bits=8)), atol=0, rtol=0)
