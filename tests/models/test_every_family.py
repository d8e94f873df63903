import pytest
from safetensors.torch import load_file, save_file

import quantui
from tests.models.sweep import MODEL_TYPES, SMALL_JOB, check_result, documented, outcome
from tests.models.tiny_configs import save_tiny_family

PROMISED = "llama mistral qwen2 qwen3 gemma2 gemma3 gemma3_text phi3 gpt2 mixtral qwen3_moe deepseek_v3 qwen3_5"
UNUSUAL = "bart bert bloom gpt_oss jamba lfm2 mamba2 mllama opt zaya"
REFUSED_FOR_EACH_REASON = "dbrx xlm rwkv hrm_text inkling2_text musicgen"
IN_EVERY_RUN = f"{PROMISED} {UNUSUAL} {REFUSED_FOR_EACH_REASON}".split()
THE_REST = [pytest.param(name, marks=pytest.mark.slow) for name in MODEL_TYPES if name not in IN_EVERY_RUN]


@pytest.mark.parametrize("model_type", [*IN_EVERY_RUN, *THE_REST])
def test_each_works_or_is_refused_in_the_plan_as_the_docs_say(model_type, tmp_path):
    found = outcome(model_type, tmp_path)
    assert found.startswith("works") or model_type not in PROMISED.split()
    assert found == documented().get(model_type), "Run `python -m tests.models.sweep` to update the docs."


def test_the_check_finds_one_linear_whose_scales_are_a_little_off(tmp_path):
    original = save_tiny_family(tmp_path / "source", "llama")
    result = quantui.quantize(tmp_path / "source", tmp_path / "result", bits=8, **SMALL_JOB).output
    tensors = {name: tensor.clone() for name, tensor in load_file(result / "model.safetensors").items()}
    tensors["model.layers.0.mlp.down_proj.weight_scale"] *= 1.1
    save_file(tensors, result / "model.safetensors", {"format": "pt"})
    with pytest.raises(AssertionError, match="The weights are off"):
        check_result(result, original)
