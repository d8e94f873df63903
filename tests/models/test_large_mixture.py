"""In miniature: an int4 DeepSeek-V3 by auto-round, in 71 shards on the Hub, on a host whose GPUs are too small."""

import json

import pytest
from safetensors.torch import load_file, save_file

import quantui
from quantui.hardware.gpu import Gpu
from tests.formats.by_hand import random_linear, save_dense, save_encoded
from tests.models.sweep import TOKENS, distance, own_logits
from tests.models.tiny_configs import auto_class, save_tiny_family
from tests.tiny_models import byte_tokenizer

NAME, REVISION, SHARDS = "owner/DeepSeek-V3-int4", "8fe0735", 71
FLOAT_LINEAR = "model.layers.1.mlp.shared_experts.down_proj"
SETTINGS = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "group_size": 32}
SETTINGS |= {"sym": True, "extra_config": {FLOAT_LINEAR: {"bits": 16}}}
ANSWER = "你好，世界"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """The folder, and the logits that transformers gives for the same weights in floats."""
    root = tmp_path_factory.mktemp("deepseek")
    save_tiny_family(root / "float", "deepseek_v3")

    def encode(module, weight):
        return None if module == FLOAT_LINEAR else random_linear(weight.shape, "gptq", symmetric=True, g_idx=False)

    folder = root / "int4"
    dense = save_dense(root / "float", root / "dense", save_encoded(root / "float", folder, SETTINGS, encode))
    tensors, places = list(load_file(folder / "model.safetensors").items()), {}
    for number in range(SHARDS):
        shard = f"model-{number + 1:05d}-of-{SHARDS:05d}.safetensors"
        save_file(dict(tensors[number::SHARDS]), folder / shard)
        places |= dict.fromkeys(dict(tensors[number::SHARDS]), shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder, own_logits(auto_class("deepseek_v3").from_pretrained(dense))


@pytest.fixture
def host(hub, sharded, tiny_model, monkeypatch):
    hub.models[NAME], hub.revisions[NAME] = tiny_model(), {REVISION: sharded[0]}
    gpus = [Gpu(index, "Small", 9 * 10**8, 9 * 10**8, (8, 0)) for index in range(2)]
    monkeypatch.setattr("quantui.planning.chat.chat_gpus", lambda: gpus)
    monkeypatch.setattr("quantui.backends.opening.choose_backend", lambda asked: "cuda")
    return hub


def test_the_plan_puts_it_on_the_cpu_before_any_download(host):
    plan = quantui.plan(NAME, revision=REVISION, length=64)
    assert (plan.blocks, plan.fits, plan.chat_vram_bytes) == (4, True, 0)
    assert any("Chat will use the CPU" in note for note in plan.notes)
    assert plan.download_bytes >= plan.source_bytes


def test_its_weights_are_read_exactly(sharded):
    assert distance(quantui.load(sharded[0], backend="torch").logits(TOKENS.tolist()), sharded[1]) < 1e-4


@pytest.mark.parametrize("experts_fit", [True, False])
def test_it_chats_on_the_cpu_at_its_revision(host, sharded, monkeypatch, experts_fit):
    monkeypatch.setattr("quantui.backends.cached_packing.weights_fit", lambda *sizes: experts_fit)
    model = quantui.load(NAME, revision=REVISION, context=128)
    assert model.backend not in ("cuda", "torch")
    assert distance(model.logits(TOKENS.tolist()), sharded[1]) < 0.1  # Activations are rounded to int8.

    spoken = iter(byte_tokenizer().encode(ANSWER))
    monkeypatch.setattr("quantui.engine.sampler.Sampler.draw", lambda *arguments: next(spoken))
    deltas = [reply.delta for reply in model.stream("你好", max_tokens=len(ANSWER.encode()))]
    assert [delta for delta in deltas if delta] == list(ANSWER)
