"""Multi-token-prediction layers. None is trained: they are random, or built to predict a model built to suit them."""

import math
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import quantui
from quantui.backends.decoder import Step
from quantui.backends.opening import open_decoder
from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.engine.lookup import Lookup
from quantui.formats.reader import Checkpoint
from quantui.models.registry import model_spec
from quantui.planning.chat import plan_chat
from quantui.planning.output import Output
from quantui.sources.source import inspect_source
from tests.formats.gguf_family_cases import CASES

TOKENS = random.Random(0).choices(range(259), k=260)
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5_moe", "glm4_moe", "glm4_moe_lite")]
BRANCH_ENDS = re.compile(r"\.(o_proj|out_proj|down_proj)(\.weight)?$")


@pytest.fixture
def with_layer(tiny_model, tmp_path):
    """A copy of a family's tiny model, whose last block is also its prediction layer's, under the published names."""

    def build(name, foreseeable=False):
        folder = shutil.copytree(tiny_model(CASES[name].model_type, **CASES[name].settings), tmp_path / name)
        tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
        last = max(int(found[1]) for key in tensors if (found := re.search(r"layers\.(\d+)\.", key)))
        final = tensors["model.norm.weight"]
        gains = [torch.rand(len(final), generator=generator) + 0.5 for _ in range(3)]
        mix = torch.randn(len(final), 2 * len(final), generator=generator) / 20
        if foreseeable:  # Each token then all but decides the next, and the layer does the same from its embedding.
            tensors = {key: tensor / 100 if BRANCH_ENDS.search(key) else tensor for key, tensor in tensors.items()}
            gains, mix = [torch.ones_like(final), gains[1], final], torch.eye(*mix.shape)
        if name.startswith("qwen"):
            block, own = "mtp.layers.0.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]
        else:
            block = f"model.layers.{last + 1}."
            own = [block + part for part in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        copied = f"model.layers.{last}."
        layer = {block + key.removeprefix(copied): tensor.flip(0) for key, tensor in tensors.items() if copied in key}
        layer |= {f"{module}.weight": each.to(final).clone() for module, each in zip(own, [*gains, mix], strict=True)}
        save_file(tensors | layer, folder / "model.safetensors", {"format": "pt"})
        return folder

    return build


@torch.no_grad()
def transformers_guesses(folder, tokens, count):
    """The layer's logits for each of `count` guesses in a row."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config, ids = model.config, torch.tensor([tokens])
    states = model.model(ids[:, :-1]).last_hidden_state
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, ["full_attention"], ["sparse"]
    if not config.model_type.startswith("qwen"):  # transformers knows the layer's number only in the real models.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
    layer, rows, ids = MtpModel.from_pretrained(model), [], ids[:, 1:]
    for _ in range(count):
        own = layer.forward_layer(0, states, torch.arange(ids.shape[1])[None] + 1, None, input_ids=ids)[:, -1:]
        rows.append(model.lm_head(own)[0, 0])
        states, ids = torch.cat([states, own], 1), torch.cat([ids, rows[-1].argmax().view(1, 1)], 1)
    return torch.stack(rows).numpy()


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", *SLOW])
def test_a_layer_gives_transformers_logits_after_a_long_prompt_and_a_wrong_guess(with_layer, name):
    folder, rows = with_layer(name), []
    decoder = open_decoder(Checkpoint.open(folder), "auto", 512, 1)[1]
    plain = decoder.forward([Step(1, 0, TOKENS[:250], 3)])
    layer = decoder.open_prediction_layer()
    head = layer._head
    layer._head = lambda states: rows.append(head(states)) or rows[-1]
    np.testing.assert_array_equal(decoder.forward([Step(0, 0, TOKENS[:250], 3)]), plain)

    def guess(known, count):
        text = TOKENS[:known]
        assert layer.catch_up(0, text, 0)
        for guessed in range(count):
            text += [layer.guess({0: text}, guessed)[0].token]

    guess(251, 4)
    decoder.forward([Step(0, 250, [*TOKENS[250:253], 7, 7], 5, drafted=4)])
    guess(254, 3)
    expected = np.concatenate([transformers_guesses(folder, TOKENS[:known], n) for known, n in ((251, 4), (254, 3))])
    errors = np.linalg.norm(np.concatenate(rows) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.01


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("deepseek_v3", marks=pytest.mark.slow), *SLOW])
def test_a_result_keeps_its_layer_and_drafts_with_it(with_layer, name, tmp_path, monkeypatch, cheap_guesses):
    monkeypatch.setattr(Lookup, "guesses", lambda self: iter(()))
    result = quantui.quantize(with_layer(name, foreseeable=True), tmp_path / "result", method="rtn", report=False)
    plain, drafting = (quantui.load(result.output, speculation=on) for on in (False, True))
    chat = [{"role": "user", "content": "A long prompt. " * 20}]
    for settings in ({"temperature": 0}, {"temperature": 0.1, "seed": 1}):
        settings["max_tokens"] = 40
        replies = [*drafting.chat_many([chat, "Hi"], **settings), drafting.chat(chat, **settings)]
        assert [reply.tokens for reply in replies] == [
            plain.chat(each, **settings).tokens for each in (chat, "Hi", chat)
        ]
        assert sum(reply.accepted_tokens for reply in replies) > sum(len(reply.tokens) for reply in replies) / 3
        chat += [{"role": "assistant", "content": replies[0].text}, {"role": "user", "content": "Go on."}]


def test_the_layer_drafts_as_well_from_a_prefix_that_was_copied(with_layer, monkeypatch, cheap_guesses):
    monkeypatch.setattr(Lookup, "guesses", lambda self: iter(()))
    folder, settings = with_layer("qwen3_5", foreseeable=True), {"temperature": 0, "max_tokens": 30}
    prompts = ["A long prompt. " * 20 + ending for ending in ("One", "Two", "Three")]
    plain, replies = quantui.load(folder, speculation=False), quantui.load(folder).chat_many(prompts, **settings)
    assert [reply.tokens for reply in replies] == [plain.chat(prompt, **settings).tokens for prompt in prompts]
    assert all(reply.accepted_tokens > len(reply.tokens) / 3 for reply in replies)


def test_a_useless_or_damaged_layer_changes_no_reply(with_layer, cheap_guesses, caplog):
    folder, settings = with_layer("qwen3_5"), {"max_tokens": 30, "seed": 0}
    plain, guessed = (quantui.load(folder, speculation=on).chat("Hi", **settings) for on in (False, True))
    assert guessed.tokens == plain.tokens
    assert guessed.drafted_tokens > 2 * guessed.accepted_tokens
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["mtp.norm.weight"][0] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert quantui.load(folder).chat("Hi", **settings).tokens == plain.tokens
    assert "without its multi-token-prediction layer" in caplog.text


@pytest.mark.parametrize("prompt", ["Hi", "A long prompt. " * 20], ids=["guessing", "reading"])
def test_a_layer_that_fails_lets_go_of_the_model_and_its_caches(with_layer, cheap_guesses, caplog, prompt):
    def out_of_memory(*_):
        failures.append(prompt)
        raise QuantUIError("There is not enough memory.")

    folder, settings, failures = with_layer("qwen3_5"), {"max_tokens": 100, "seed": 0}, []
    model = quantui.load(folder)
    runner = model._scheduler._speculator._drafter._runner
    runner.run = out_of_memory
    assert (
        model.chat(prompt, **settings).tokens == quantui.load(folder, speculation=False).chat(prompt, **settings).tokens
    )
    assert (len(failures), caplog.text.count("Drafting failed"), len(runner.slots)) == (1, 1, 0)


def test_the_plan_counts_the_layer_only_where_it_is_held(with_layer):
    spec = model_spec(source := inspect_source(with_layer("deepseek_v3")))
    bare, output, ample = replace(spec, prediction_layer=None), Output(IntScheme(4, 32), 0), 1 << 40

    def more(output, ram):
        return plan_chat(spec, output, 2, ram).ram_bytes - plan_chat(bare, output, 2, ram).ram_bytes

    stored = source.tensors
    sizes = {name: 2 * math.prod(info.shape) for name, info in stored.items() if f"layers.{spec.blocks}." in name}
    held = sum(size for name, size in sizes.items() if ".experts." not in name)
    assert more(output, ample) == pytest.approx(sum(sizes.values()), rel=0.02)
    assert more(replace(output, rounds_tables=True), ample) == 0
    needed = plan_chat(bare, output, 2, ample).ram_bytes
    short = plan_chat(spec, output, 2, needed + held + 4096).ram_bytes
    assert short - plan_chat(bare, output, 2, needed - 1).ram_bytes == pytest.approx(held, rel=0.03)
