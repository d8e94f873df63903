"""Each described family in the native decoder, against transformers, and the memory that its sequences keep."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from quantui.backends import footprint, native
from quantui.backends.decoder import MOST_DRAFTED, Step
from quantui.backends.opening import open_decoder
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.models.families.graphs import DESCRIPTIONS, WRAPPERS
from quantui.models.registry import running_spec
from tests.backends.test_decoders import relative_error
from tests.formats.gguf_family_cases import CASES
from tests.kernels.paths import BASELINE, TESTED_PATHS, library_for
from tests.models.tiny_configs import save_tiny_family
from tests.tiny_models import calm_gemma_norm

TOKENS = torch.randint(259, (900,), generator=torch.Generator().manual_seed(1)).tolist()
WITH_MEMORY_OF_THEIR_OWN = ["gemma4-edge", "gpt_oss", "qwen3_5", "lfm2", "granite-4-h", "deepseek_v3"]


@pytest.fixture
def family(tiny_model):
    library_for(BASELINE)
    return lambda name, **changes: tiny_model(CASES[name].model_type, **CASES[name].settings | changes)


def decoder_of(folder, context=1024, backend=BASELINE, **options):
    decoder = open_decoder(Checkpoint.open(folder), backend, context, threads=2, **options)[1]
    assert decoder.general_path == ""
    return decoder


def all_logits(decoder, tokens, slot=0):
    return torch.from_numpy(decoder.forward([Step(slot, 0, tokens, len(tokens))]))


@torch.no_grad()
def transformers_logits(folder, tokens):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


def usual_error(found, expected):
    """Nine tokens in ten: where two experts nearly tie, the least rounding chooses the other."""
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.9).item()


def test_every_description_has_a_case():
    assert DESCRIPTIONS.keys() - {case.model_type for case in CASES.values()} == {"ministral"}


@pytest.mark.parametrize("name", CASES)
def test_a_family_gives_transformers_logits(family, name):
    folder, tokens = family(name), TOKENS[:300]  # Past the end of a short window's ring.
    found, expected = all_logits(decoder_of(folder), tokens), transformers_logits(folder, tokens)
    assert usual_error(found, expected) < 3e-3
    assert relative_error(found, expected) < 0.03


@pytest.mark.parametrize("name", ["smollm3", "granite-4-h", "gemma4-moe", "qwen3_5", "lfm2", "deepseek_v3", "phi3"])
def test_every_bias_that_a_config_can_declare_is_added(family, name):
    folder = family(name, attention_bias=True, mlp_bias=True, conv_bias=True, mamba_proj_bias=True)
    assert usual_error(all_logits(decoder_of(folder), TOKENS[:30]), transformers_logits(folder, TOKENS[:30])) < 3e-3


@pytest.mark.parametrize("model_type", [name for name in WRAPPERS if name != "kimi_k2"])  # It is read as DeepSeek-V3.
def test_a_model_that_also_sees_pictures_runs_its_text_model(tmp_path, model_type):
    library_for(BASELINE)
    tokens = torch.tensor([[token % 200 for token in TOKENS[:40]]])
    model = save_tiny_family(tmp_path, model_type)
    for name, gains in model.named_parameters():
        if model_type.startswith("gemma4") and "norm" in name:
            calm_gemma_norm(model_type, name, gains)
    model.save_pretrained(tmp_path)
    expected = model(input_ids=tokens).logits[0]
    assert usual_error(all_logits(decoder_of(tmp_path, 64), tokens[0].tolist()), expected) < 3e-3


def test_a_bias_that_the_config_does_not_declare_is_ignored(family, tmp_path):
    file = shutil.copytree(family("granite"), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attention_bias": False}))
    found = all_logits(decoder_of(file.parent), TOKENS[:30])
    assert usual_error(found, transformers_logits(file.parent, TOKENS[:30])) < 3e-3


@pytest.mark.parametrize("path", [path for path in TESTED_PATHS if path != BASELINE])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "deepseek_v3"])
def test_every_path_runs_the_new_operations(family, monkeypatch, name, path):
    expected = all_logits(decoder_of(family(name)), TOKENS[:20])
    monkeypatch.setattr(native, "native_library", lambda: library_for(path))
    decoder = native.NativeDecoder(Checkpoint.open(family(name)), path, 64, 2, lambda *_: None)
    assert usual_error(all_logits(decoder, TOKENS[:20]), expected) < 1e-3


@pytest.mark.parametrize("name", ["qwen2", *WITH_MEMORY_OF_THEIR_OWN])
def test_an_8_bit_cache_is_close_and_smaller(family, name):
    exact, small = (decoder_of(family(name), cache_bits=bits) for bits in (16, 8))
    assert 1e-4 < usual_error(all_logits(small, TOKENS[:150]), all_logits(exact, TOKENS[:150])) < 0.04
    assert small._runner._network.memory.page_bytes < 0.6 * exact._runner._network.memory.page_bytes


@pytest.mark.parametrize("name", WITH_MEMORY_OF_THEIR_OWN)
@pytest.mark.parametrize("bits", [8, 16])
def test_the_plan_counts_what_a_sequence_keeps(family, name, bits):
    memory = decoder_of(family(name), 4096, cache_bits=bits)._runner._network.memory
    planned = footprint.cache_bytes(running_spec(Checkpoint.open(family(name)).source).graph, 4096, bits)
    assert planned == pytest.approx(memory.page_bytes + footprint.STATE_COPIES * memory.state_bytes, rel=0.07)


def test_a_sliding_block_keeps_only_its_window(family):
    short, long = (decoder_of(family("gemma3"), context)._runner._network.memory for context in (1024, 4096))
    assert short.state_bytes == long.state_bytes > 0
    assert long.page_bytes == 4096 * 2 * 2 * (2 * 32 + 4)  # The one block in six that sees everything.


@pytest.mark.parametrize("name", WITH_MEMORY_OF_THEIR_OWN)
def test_any_walk_through_two_slots_gives_the_bits_of_a_fresh_pass(family, name):
    """Prompts, replies, guesses that are taken back, and jumps to anywhere earlier."""
    decoder, chance, texts = decoder_of(family(name)), random.Random(0), {0: [], 1: []}
    for _ in range(25):
        steps = []
        for slot, text in texts.items():
            back = chance.choice([0, 0, 0, 1, 3, MOST_DRAFTED, MOST_DRAFTED + 1, 60, 300])
            position = max(0, len(text) - back) if len(text) < 600 else chance.choice([0, 100])
            count, drafts = chance.choice([(1, 0), (1, 0), (5, 4), (17, 16), (9, 0), (200, 0)])
            text[position:] = chance.choices(TOKENS, k=count)
            steps.append(Step(slot, position, text[position:], count if drafts else chance.choice([0, 1, 1]), drafts))
        found = decoder.forward(steps)
        fresh = [decoder.forward([Step(2, 0, texts[step.slot], step.outputs)]) for step in steps]
        np.testing.assert_array_equal(found, np.concatenate(fresh))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_chats_next_turn_goes_on_from_near_the_end_of_its_last_prompt(family, name):
    decoder = decoder_of(family(name))
    decoder.forward([Step(0, 0, TOKENS[:400], 1)])
    for position in range(400, 700, 5):
        decoder.forward([Step(0, position, TOKENS[position : position + 5], 5, drafted=4)])
    positions = [700, 697, 440, 390, 20]
    assert [decoder.reusable(0, position) for position in positions] == [700, 697, 400, 390, 0]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_requests_with_one_system_prompt_reuse_it_from_the_third_on(family, name):
    decoder, starts = decoder_of(family(name)), []
    for own in range(3):
        text = TOKENS[:400] + TOKENS[400 + own :]
        starts.append(decoder.reusable(0, 400))
        for position in range(starts[-1], len(text), 180):
            piece = text[position : position + 180]
            found = decoder.forward([Step(0, position, piece, int(position + 180 >= len(text)))])
    assert starts == [0, 0, 360]
    np.testing.assert_array_equal(found, decoder.forward([Step(1, 0, text, 1)]))


def test_long_rope_changes_frequencies_when_a_reply_outgrows_the_short_ones(family):
    decoder = decoder_of(folder := family("phi3-long"))
    found = [decoder.forward([Step(0, 0, TOKENS[:63], 1)])]
    found += [decoder.forward([Step(0, at, [TOKENS[at]], 1)]) for at in (63, 64, 65)]
    expected = torch.stack([transformers_logits(folder, TOKENS[:end])[-1] for end in (63, 64, 65, 66)])
    assert relative_error(torch.from_numpy(np.concatenate(found)), expected) < 3e-3


def test_a_model_that_its_description_does_not_cover_says_why_it_takes_the_general_path(family):
    checkpoint = Checkpoint.open(family("granite", hidden_act="relu"))
    assert "relu activation" in open_decoder(checkpoint, BASELINE, 64, 1)[1].general_path
    with pytest.raises(QuantUIError, match=r"8-bit KV cache.*relu"):
        open_decoder(checkpoint, BASELINE, 64, 1, cache_bits=8)


@pytest.mark.parametrize("change", [{"num_experts_per_tok": 99}, {"kv_lora_rank": 32}, {"n_routed_experts": 16}])
def test_a_config_that_contradicts_the_tensors_never_reaches_the_kernels(family, tmp_path, change):
    file = shutil.copytree(family("deepseek_v3"), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(QuantUIError):
        open_decoder(Checkpoint.open(file.parent), BASELINE, 64, 1)
