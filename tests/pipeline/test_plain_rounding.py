import subprocess
import sys

import pytest
import torch

import quantui
from quantui.formats.reader import Checkpoint
from quantui.methods.rtn_method import Rtn
from quantui.pipeline import plain_rounding
from tests.models.tiny_configs import save_tiny_family

PLAINLY = {"method": "rtn", "report": False}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("gpt2", {"bits": 3}),
        pytest.param("gpt_oss", {"asymmetric": True}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"format": "gptq"}, marks=pytest.mark.slow),
    ],
)
def test_it_writes_what_the_general_block_loop_does(tmp_path, monkeypatch, family, options):
    save_tiny_family(source := tmp_path / "source", family)
    monkeypatch.setattr(plain_rounding, "_WEIGHTS_AT_ONCE", 10_000)
    monkeypatch.setattr("quantui.formats.safetensors_format._MOST_HEADER_SHARE", 1)

    def tensors(name):
        result = Checkpoint.open(quantui.quantize(source, tmp_path / name, **PLAINLY | options).output)
        return result.config, {name: result.tensor(name).clone() for name in result.tensors}

    config, found = tensors("native")
    monkeypatch.setattr(plain_rounding, "torch_kernels", lambda device, spare: None)
    torch.testing.assert_close(tensors("torch")[1], found, rtol=0, atol=0)
    monkeypatch.setattr(Rtn, "only_rounds", False)
    expected_config, expected = tensors("general")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert config == expected_config


@pytest.mark.slow
def test_a_family_that_is_not_traced_needs_none_of_transformers_models(tiny_model, tmp_path):
    job = f"quantui.quantize({str(tiny_model())!r}, {str(tmp_path)!r}, **{PLAINLY})"
    script = f"import sys, quantui; {job}; sys.exit('transformers.modeling_utils' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
