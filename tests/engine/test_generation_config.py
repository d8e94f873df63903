"""A model's own settings for drawing a reply, against transformers' `generate`."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import quantui
from quantui.cli.main import main
from quantui.core.errors import QuantUIError
from quantui.engine.logits_processors import LogitsProcessors
from quantui.engine.reply import Sampling
from quantui.engine.sampler import Sampler
from quantui.sources.generation_config import GenerationConfig
from tests.tiny_models import byte_tokenizer

HI = [{"role": "user", "content": "Hi"}]
END = 2


@pytest.fixture
def stating(model_copy):
    def make(settings, config=None):
        folder = model_copy(config=config)
        (folder / "generation_config.json").unlink()
        if settings is not None:
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END} | settings))
        return folder

    return make


@pytest.fixture(scope="module")
def plain(tiny_model):
    return quantui.load(tiny_model()).chat(HI, temperature=0, max_tokens=16).tokens


def generated(folder):
    inputs = byte_tokenizer().apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens[:-1] if tokens[-1] == END else tokens


CHANGES = {
    "repetition_penalty": lambda plain: {"repetition_penalty": 0.5},
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[2:4]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:1]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[1:3], [END]]},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 2, "sequence_bias": [[[70], 50.0]]},
    "min_new_tokens": lambda plain: {"min_new_tokens": 3, "sequence_bias": [[[END], 50.0]]},
    "min_length": lambda plain: {"min_length": 25, "sequence_bias": [[[END], 50.0]]},
    "forced_eos_token_id": lambda plain: {"forced_eos_token_id": END},
    "a decay": lambda plain: {"exponential_decay_length_penalty": [2, 3.0]},
    "top_k": lambda plain: {"do_sample": True, "top_k": 1, "suppress_tokens": plain[:1]},
    "min_p": lambda plain: {"do_sample": True, "min_p": 1.0, "suppress_tokens": plain[:1]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_reply_with_no_settings_is_that_of_generate(stating, plain, change):
    folder = stating({"do_sample": False} | CHANGES[change](plain))
    assert quantui.load(folder).chat(HI, max_tokens=16).tokens == generated(folder) != plain


def test_an_old_folder_has_them_in_its_config(stating, plain):
    folder = stating(None, {"do_sample": True, "top_k": 1, "suppress_tokens": plain[:1]})
    assert quantui.load(folder).chat(HI, max_tokens=16).tokens == generated(folder) != plain


@pytest.mark.parametrize(
    ("settings", "config", "expected"),
    [
        ({}, {"temperature": 0.1}, (0.7, 0.95, 0)),
        ({"do_sample": True, "top_p": 0.9}, None, (1, 0.9, 50)),
        ({"temperature": 0.6, "top_k": -1, "top_p": None}, None, (0.6, 0.95, 0)),
        ({"do_sample": False, "temperature": 0.6}, None, (0, 0.95, 0)),
        (None, {"do_sample": False, "temperature": 1.0, "top_k": 50, "length_penalty": 1.0}, (0.7, 0.95, 0)),
    ],
)
def test_what_a_model_leaves_unsaid(stating, settings, config, expected):
    used = quantui.load(stating(settings, config)).chat(HI, max_tokens=1).sampling
    assert (used.temperature, used.top_p, used.top_k) == expected


def test_the_callers_settings_come_before_the_models(stating, tiny_model, capsys):
    own = {"temperature": 1.5, "top_p": 0.8, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.3}
    folder, bare = stating(own | {"do_sample": True, "max_new_tokens": 9}), quantui.load(tiny_model())
    model, expected = quantui.load(folder), bare.chat(HI, seed=1, max_tokens=9, **own).tokens
    assert model.chat(HI, seed=1).tokens == model.chat_many([HI], seed=1)[0].tokens == expected
    assert model.chat(HI, seed=1, top_k=0).tokens == bare.chat(HI, seed=1, max_tokens=9, **own | {"top_k": 0}).tokens
    assert model.chat(HI, seed=1, top_k=0).tokens != expected
    assert main(["chat", str(folder), "--prompt", "Hi", "--seed", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == expected


def test_its_stop_strings_end_a_reply_and_what_cannot_be_obeyed_is_named(stating):
    folder = stating({"stop_strings": "dd", "sequence_bias": [[[70], 50.0]], "num_beams": 4})
    reply = quantui.load(folder).chat(HI)
    assert (reply.text, len(reply.tokens), reply.finish_reason) == ("", 2, "stop")
    assert "num_beams" in reply.notice


@pytest.mark.parametrize(("settings", "cause"), [({"top_p": 95}, "top_p"), ({"bad_words_ids": [[259]]}, "token 259")])
def test_a_malformed_setting_is_named(stating, settings, cause):
    with pytest.raises(QuantUIError, match=rf"{cause}.* generation_config\.json"):
        quantui.load(stating(settings))


@pytest.mark.parametrize(
    ("name", "warper", "share"),
    [
        ("min_p", "MinPLogitsWarper", 0.3),
        ("typical_p", "TypicalLogitsWarper", 0.5),
        ("epsilon_cutoff", "EpsilonLogitsWarper", 0.08),
        ("eta_cutoff", "EtaLogitsWarper", 0.3),
    ],
)
def test_other_cuts_follow_transformers(name, warper, share):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    nucleus = transformers.TopPLogitsWarper(0.9)(None, logits)
    expected = getattr(transformers, warper)(share)(None, nucleus).softmax(-1)[0].numpy()
    assert (expected > 0).sum() < nucleus.isfinite().sum()
    config = GenerationConfig(**{name: share})
    sampler = Sampler(Sampling(top_p=0.9, seed=0).filled(config.sampling), LogitsProcessors(config, [], 1, 1))
    found = np.bincount([sampler.draw(logits[0].numpy(), []) for _ in range(1000)], minlength=30) / 1000
    assert np.abs(found - expected).max() < 0.05
    assert np.array_equal(found > 0, expected > 0)
