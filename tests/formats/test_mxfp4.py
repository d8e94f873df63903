"""gpt-oss as it is published. transformers' own decoder says what its bytes mean."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantui
from quantui.backends.native_weights import native_linear
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from tests.formats.gguf_cases import update_json
from tests.kernels.paths import BASELINE

EXPERTS = "model.layers.1.mlp.experts"


def in_mxfp4(folder, edit=lambda tensors: None):
    """Gives the model other experts, at random. Returns its tensors as floats."""
    floats, stored = load_file(folder / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for name, tensor in floats.items():
        if tensor.ndim < 3:
            stored[name] = tensor
            continue
        shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 123, shape, dtype=torch.uint8, generator=generator)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales)
    edit(stored)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    update_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return floats


@pytest.fixture
def gpt_oss(model_copy):
    return model_copy("gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)


def test_its_floats_are_those_of_transformers(gpt_oss, tmp_path):
    expected = in_mxfp4(gpt_oss)
    found = load_file(quantui.convert(gpt_oss, tmp_path / "out", format="float").output / "model.safetensors")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name].float(), tensor.float()) for name, tensor in expected.items())


def test_its_experts_run_natively_in_their_blocks(gpt_oss):
    in_mxfp4(gpt_oss)
    module = "model.layers.0.mlp.experts.1.down_proj"
    checkpoint, tokens = Checkpoint.open(gpt_oss), list(range(3, 23))
    assert str(native_linear(checkpoint, module, checkpoint.dense(module).shape).scheme) == "MXFP4"
    found, expected = (quantui.load(gpt_oss, backend=backend).logits(tokens) for backend in (BASELINE, "torch"))
    expected, likeliest = expected.topk(50)  # The others are scored by the head's 4-bit copy.
    found = found.gather(1, likeliest)
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", lambda tensor: tensor[..., :1].clone(), "not stored as its config says"),
        ("down_proj_scales", lambda tensor: tensor.fill_(255), "not stored as its config says"),
        ("down_proj_scales", lambda tensor: tensor.float(), "lacks the tensor"),
        ("gate_up_proj_blocks", lambda tensor: tensor[:, 1:].clone(), "lacks the tensor"),
        ("gate_up_proj_blocks", lambda tensor: tensor[1:].clone(), "lacks the tensor"),
    ],
)
def test_a_damaged_one_is_refused(gpt_oss, tmp_path, name, change, message):
    in_mxfp4(gpt_oss, lambda tensors: tensors.update({f"{EXPERTS}.{name}": change(tensors[f"{EXPERTS}.{name}"])}))
    with pytest.raises(QuantUIError, match=message):
        quantui.convert(gpt_oss, tmp_path / "out", format="float")
