import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import quantui
from quantui.core.errors import QuantUIError
from quantui.distributed.sources import SourceRef
from quantui.formats.reader import Checkpoint
from quantui.methods.recipe import Recipe
from quantui.models.families.llama import describe
from quantui.models.padding import mlp_widths, pad_mlps
from quantui.planning.tensor_parallel import parallel_sizes
from quantui.sources.source import inspect_source
from tests.formats import by_hand

TOKENS = torch.randint(259, (1, 24), generator=torch.Generator().manual_seed(0))
QWEN2_72B = {
    "model_type": "qwen2",
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 152_064,
}
EXPERTS = {"moe_intermediate_size": 96, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("width", "group_size", "format", "sizes"),
    [
        (29_568, 128, "awq", [1]),
        (29_568, 32, "gptq", [1, 2, 4]),
        (29_696, 128, "awq", [1, 2, 4, 8]),
        (29_568, 128, "float", [1, 2, 4, 8, 16, 32, 64]),
        (29_696, 32, "gguf", []),
    ],
)
def test_the_sizes_that_split_qwen2_72b(width, group_size, format, sizes):
    spec = describe(QWEN2_72B | {"intermediate_size": width})
    assert parallel_sizes(spec, Recipe(format=format), group_size) == sizes


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"mlp_bias": True}),
        ("phi3", {}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 2}),
        ("qwen2_moe", EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 64, "mlp_only_layers": [0]}),
    ],
)
@torch.no_grad()
def test_a_padded_model_computes_the_same_in_transformers(tiny_model, tmp_path, family, overrides):
    source = inspect_source(tiny_model(family, **overrides))
    view = Checkpoint(pad_mlps(source, {key: width + 40 for key, width in mlp_widths(source).items()}))
    tensors = {name: view.tensor(name).clone() for name in view.float_names()}
    assert view.source.weight_bytes == sum(each.nbytes for each in tensors.values()) > source.weight_bytes
    view.model_config().save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    found, wanted = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(TOKENS).logits
        for each in (tmp_path, source.folder)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_groups_shrink_to_fit_each_gpus_heads(tiny_model):
    plan = quantui.plan(tiny_model(intermediate_size=320), tensor_parallel=2)
    assert (plan.scheme.group_size, plan.tensor_parallel_sizes) == (64, [1, 2])
    assert any("from 320 to 384, so that 2 GPUs" in note for note in plan.notes)


@pytest.mark.parametrize("format", ["compressed-tensors", "gguf"])
def test_a_width_that_no_group_fits_is_padded(tiny_model, tmp_path, format):
    source, options = tiny_model(intermediate_size=200), {"bits": 8, "format": format, "samples": 2, "length": 64}
    plan = quantui.plan(source, **options)
    result = quantui.quantize(source, tmp_path, report=False, **options)
    assert any("padded with zeros from 200 to" in note for note in plan.notes)
    assert result.size_bytes == pytest.approx(plan.output_bytes, rel=0.01)
    assert quantui.evaluate(tmp_path, windows=2, length=64).kl < 1e-3


def test_a_quantized_source_keeps_its_codes_when_padded(tiny_model, tmp_path):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32}
    weights = by_hand.save_random(tiny_model(intermediate_size=96), tmp_path / "awq", settings, "gemm")
    result = quantui.quantize(tmp_path / "awq", tmp_path / "out", asymmetric=True, tensor_parallel=2, method="rtn")
    assert "converted exactly" in result.warnings[0]
    written = Checkpoint.open(result.output)
    assert written.config["intermediate_size"] == 128
    for module, weight in weights.items():
        found, expected = written.dense(module), torch.zeros(written.linear(module).shape)
        expected[: len(weight), : weight.shape[1]] = weight
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 3}, "3 GPUs cannot share the 4 attention heads.*size of 1, 2, 4"),
        ({"tensor_parallel": 2, "group_size": 128}, "Use groups of 32 or 64"),
        ({"tensor_parallel": 2, "format": "gguf"}, "Leave the tensor-parallel size out"),
    ],
)
def test_what_padding_cannot_mend_is_refused(tiny_model, options, message):
    with pytest.raises(QuantUIError, match=message):
        quantui.plan(tiny_model(), **options)


def test_a_clusters_worker_finds_the_same_padded_model(tiny_model):
    padded = pad_mlps(inspect_source(tiny_model()), {"intermediate_size": 384})
    assert SourceRef.of(padded).find() == padded
