"""How far RoPE scaling lets a model read, in each of its spellings, and that it reads as transformers does."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from tests.tiny_models import byte_tokenizer

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [1.0, 3.0] * 8, ORIGINAL: 128}
DYNAMIC = {"type": "dynamic", "factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 200, "layer_types": ["sliding_attention"] * 2}
TOKENS = torch.randint(3, 259, (400,), generator=torch.Generator().manual_seed(0)).tolist()
SCALED_TO_512 = {
    "yarn": ("llama", 128, {"rope_parameters": YARN}),
    "yarn as it was spelled": ("qwen2", 128, {"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 5e4}),
    "yarn from a shorter original": ("qwen3", 160, {"rope_scaling": YARN | {ORIGINAL: 128}}),
    "yarn with its original outside": ("llama", 256, {"rope_scaling": YARN, ORIGINAL: 128}),
    "yarn already stretched": ("llama", 512, {"rope_parameters": YARN | {ORIGINAL: 128}}),
    "yarn with a window past the stated maximum": ("qwen2", 128, {"rope_parameters": YARN} | WINDOW),
    "yarn in a surveyed family": ("granite", 128, {"rope_scaling": YARN}),
    "linear": ("llama", 128, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic": ("llama", 128, {"rope_scaling": DYNAMIC}),
    "llama3": ("llama", 512, {"rope_scaling": LLAMA3}),
    "longrope": ("llama", 512, {"rope_scaling": LONGROPE}),
}


@pytest.fixture
def scaled(model_copy):
    def make(case):
        family, stated, settings = SCALED_TO_512[case]
        config = {"max_position_embeddings": stated, "rope_parameters": None} | settings
        return model_copy(family, config, dtype=torch.float32)

    return make


@pytest.mark.parametrize("case", SCALED_TO_512)
@torch.no_grad()
def test_a_scaled_model_reads_512_tokens_as_transformers_does(scaled, case):
    folder = scaled(case)
    model, reference = quantui.load(folder, threads=1), AutoModelForCausalLM.from_pretrained(folder)
    assert model.context == 512
    for length in (400, 50):  # Some scalings treat a short text differently, also after a long one.
        expected = reference(torch.tensor([TOKENS[:length]])).logits[0]
        assert (model.logits(TOKENS[:length]) - expected).norm() / expected.norm() < 2e-3


def test_a_maximum_that_gemma_3_states_after_scaling_is_kept(model_copy):
    config = {
        "max_position_embeddings": 512,
        "rope_parameters": None,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    folder = model_copy("gemma3_text", config, layer_types=["sliding_attention", "full_attention"])
    assert quantui.load(folder).context == 512


def test_a_reply_that_crosses_into_dynamic_scaling_is_that_of_transformers(scaled):
    folder = scaled("dynamic")
    prompts = [[{"role": "user", "content": "word " * count}] for count in (60, 20)]
    replies = quantui.load(folder, backend="torch").chat_many(
        prompts, temperature=0, repetition_penalty=1, max_tokens=20
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = byte_tokenizer().apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt").input_ids
        expected = AutoModelForCausalLM.from_pretrained(folder).generate(ids, do_sample=False, max_new_tokens=20)
        assert reply.tokens == expected[0, ids.shape[1] :].tolist()
