"""What other quantizers write.

QUANTUI_TEST_TOOLS names a Python that has auto-round and llm-compressor, and QUANTUI_TEST_GPTQMODEL one with GPTQModel.
"""

import os
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

import quantui

pytestmark = pytest.mark.slow
OURS = {
    "our-gptq": {"format": "gptq"},
    "our-v2": {"format": "gptq", "bits": 3, "asymmetric": True},
    "our-awq": {"format": "awq"},
}


def python_in(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def assert_same_logits(folder, count):
    saved = list(folder.glob("*/own.logits"))
    assert len(saved) == count
    for file in saved:
        own, (config,) = load_file(file), file.parent.rglob("config.json")
        assert "quantization_config" in config.read_text()
        for backend, tolerance in (("torch", 0.01), ("auto", 0.1)):
            found = quantui.load(config.parent, backend=backend).logits(own["tokens"].tolist())
            assert (found - own["logits"]).norm() < tolerance * own["logits"].norm(), (file.parent.name, backend)


def test_their_checkpoints_give_their_own_logits(tiny_model, tmp_path):
    python, script = python_in("QUANTUI_TEST_TOOLS"), Path(__file__).with_name("other_tools.py")
    subprocess.run([python, script, tiny_model("qwen2"), tmp_path], check=True, cwd=tmp_path)
    assert_same_logits(tmp_path, 7)


def test_gptqmodel_and_quantui_read_each_others_checkpoints(model_copy, tmp_path):
    def make_zero_points_0(tensors):
        for name in (name for name in tensors if name.endswith("up_proj.weight")):
            tensors[name][::5].abs_()

    python, script = python_in("QUANTUI_TEST_GPTQMODEL"), Path(__file__).with_name("with_gptqmodel.py")
    source = model_copy("qwen2", edit=make_zero_points_0)
    for name, options in OURS.items():
        quantui.quantize(source, tmp_path / name, method="rtn", group_size=32, report=False, **options)
    # It needs two workers even on two cores, and would otherwise compile for minutes.
    settings = {"GPTQMODEL_CPU_WORKERS": "2", "GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([python, script, source, ".", *OURS], check=True, cwd=tmp_path, env=os.environ | settings)
    assert_same_logits(tmp_path, 7)
