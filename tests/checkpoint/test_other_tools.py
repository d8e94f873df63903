"""What auto-round and llm-compressor write. QUANTUI_TEST_TOOLS names a Python that has both."""

import os
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

import quantui

PYTHON = os.environ.get("QUANTUI_TEST_TOOLS")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="QUANTUI_TEST_TOOLS is not set")]


def test_their_checkpoints_give_their_own_logits(tiny_model, tmp_path):
    script = Path(__file__).with_name("other_tools.py")
    subprocess.run([PYTHON, script, tiny_model("qwen2"), tmp_path], check=True, cwd=tmp_path)
    saved = list(tmp_path.glob("*/own.logits"))
    assert len(saved) == 7
    for file in saved:
        own, (config,) = load_file(file), file.parent.rglob("config.json")
        assert "quantization_config" in config.read_text()
        for backend, tolerance in (("torch", 0.01), ("auto", 0.1)):
            found = quantui.load(config.parent, backend=backend).logits(own["tokens"].tolist())
            assert (found - own["logits"]).norm() < tolerance * own["logits"].norm(), (file.parent.name, backend)
