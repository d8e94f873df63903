import pytest

from tests.families.sweep import MODEL_TYPES, documented, outcome

PROMISED = "llama mistral qwen2 qwen3 gemma2 gemma3 gemma3_text phi3 gpt2 mixtral qwen3_moe deepseek_v3 qwen3_5"
UNUSUAL = "bart bert bloom gpt_oss jamba lfm2 mamba2 mllama opt"
REFUSED_FOR_EACH_REASON = "dbrx xlm rwkv hrm_text inkling2_text musicgen"
IN_EVERY_RUN = f"{PROMISED} {UNUSUAL} {REFUSED_FOR_EACH_REASON}".split()


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name in IN_EVERY_RUN else pytest.mark.slow) for name in MODEL_TYPES]
)
def test_each_works_or_is_refused_in_the_plan_as_the_docs_say(model_type, tmp_path):
    found = outcome(model_type, tmp_path)
    assert found.startswith("works") or model_type not in PROMISED.split()
    assert found == documented().get(model_type, found), "Run `python -m tests.families.sweep` to update the docs."
