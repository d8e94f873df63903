"""Every backend's logits against transformers."""

import itertools
import json
import re
import shutil
import time

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from quantui.backends import head, native
from quantui.backends import registry as backends
from quantui.backends.decoder import Step
from quantui.backends.opening import open_decoder
from quantui.core.errors import QuantUIError
from quantui.core.scheme import STORED_WIDTHS, IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.engine.model import load
from quantui.formats.reader import Checkpoint
from quantui.methods.grid import round_to_nearest
from tests.kernels.paths import BASELINE, TESTED_PATHS, library_for
from tests.tiny_models import FAMILIES

TOKENS = torch.randint(259, (200,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3 | STRETCHED}),
    "mistral": ("mistral", {"sliding_window": 70, "num_key_value_heads": 1, "dtype": torch.float16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": (
        "qwen3",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn", "factor": 64.0} | STRETCHED},
    ),
    "odd": ("llama", {"hidden_size": 84, "intermediate_size": 50, "head_dim": 22, "dtype": torch.float32}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64, "sliding_window": 30}),
    "qwen2_moe": (
        "qwen2_moe",
        EXPERTS | {"shared_expert_intermediate_size": 96, "use_sliding_window": True, "sliding_window": 7},
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
}


@pytest.fixture(params=[*TESTED_PATHS, "torch"])
def backend(request, monkeypatch):
    if request.param != "torch":
        library = library_for(request.param)
        monkeypatch.setattr(native, "native_library", lambda: library)
        monkeypatch.setattr(backends, "_problem", lambda name: "")
    return request.param


@pytest.fixture
def exact_head(monkeypatch):
    """A random model's logits are all alike, so a rounded head's unlikely ones would hide the blocks' errors."""
    monkeypatch.setattr(head, "head_scheme", lambda bits: None)


@torch.no_grad()
def transformers_logits(source, tokens, quantized=None):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if quantized:
        checkpoint = Checkpoint.open(quantized)
        model.load_state_dict(
            {
                name: checkpoint.dense(name.removesuffix(".weight"))
                if name.endswith("weight")
                else checkpoint.tensor(name)
                for name in model.state_dict()
            }
        )
    return model(torch.tensor([tokens])).logits[0]


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_models(tiny_model, backend, variant):
    family, overrides = VARIANTS[variant]
    folder = tiny_model(family, **overrides)
    tokens = TOKENS if backend in (BASELINE, "torch") else TOKENS[:72]  # Emulation is slow.
    found = load(folder, backend=backend, threads=2).logits(tokens)
    assert relative_error(found, transformers_logits(folder, tokens)) < (1e-4 if backend == "torch" else 2e-3)


@pytest.mark.parametrize(
    ("family", "scheme"),
    list(zip(FAMILIES, [(4, 32, False), (8, 64, True), (3, 128, True), (4, 64, False)], strict=True)),
)
def test_quantized_models(tiny_model, tiny_quantized, backend, exact_head, family, scheme):
    folder = tiny_quantized(family, *scheme)
    found = load(folder, backend=backend).logits(TOKENS[:40])
    expected = transformers_logits(tiny_model(family), TOKENS[:40], folder)
    assert relative_error(found, expected) < (1e-4 if backend == "torch" else 0.05)


def test_the_likeliest_tokens_are_scored_from_exact_rows(tiny_quantized, monkeypatch):
    library_for(BASELINE)
    folder = tiny_quantized(vocab_size=5000)
    found = load(folder, backend=BASELINE).logits(TOKENS[:9])
    monkeypatch.setattr(head, "head_scheme", lambda bits: None)
    exact = load(folder, backend=BASELINE).logits(TOKENS[:9])
    leaders = exact.topk(50).indices
    torch.testing.assert_close(found.gather(1, leaders), exact.gather(1, leaders), rtol=0, atol=1e-4)
    assert 0.01 < relative_error(found, exact) < 0.1


def test_each_linear_may_have_its_own_scheme(tiny_model, backend, exact_head, monkeypatch):
    schemes = {
        "q": IntScheme(4, 128),
        "k": IntScheme(8, 32, False),
        "up": IntScheme(2, 64, False),
        "down": IntScheme(8, 128),
    }
    stored = Checkpoint.linear

    def mixed(checkpoint, name):
        weight, scheme = stored(checkpoint, name), schemes.get(name.rpartition(".")[2].removesuffix("_proj"))
        if not scheme:
            return weight
        groups = weight.float().unflatten(1, (-1, scheme.group_size))
        scales = groups.abs().amax(-1) / -scheme.mid_code
        codes = ((groups / scales[..., None]).round() + scheme.mid_code).clamp(0, scheme.max_code)
        return QuantizedWeight.from_codes(scheme, codes.flatten(1), scales, torch.full_like(scales, scheme.mid_code))

    monkeypatch.setattr(Checkpoint, "linear", mixed)
    expected = transformers_logits(tiny_model(), TOKENS[:40], tiny_model())
    assert relative_error(load(tiny_model(), backend=backend).logits(TOKENS[:40]), expected) < 0.05


def test_the_cache_gives_what_a_fresh_pass_gives(tiny_quantized, backend):
    model = load(tiny_quantized("mistral", sliding_window=20), backend=backend, threads=3)
    fresh = model.logits(TOKENS[:70])
    model.logits(TOKENS[:30] + TOKENS[100:150])
    steps = [Step(0, 30, TOKENS[30:60], 1), *(Step(0, at, [TOKENS[at]], 1) for at in range(60, 70))]
    stepped = torch.cat([torch.from_numpy(model._decoder.forward([step])) for step in steps])
    torch.testing.assert_close(stepped, fresh[59:], rtol=0, atol=1e-3 if backend == "torch" else 0)


def test_values_beyond_float16_survive_the_cache(tiny_model, backend, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    attention = model.model.layers[0].self_attn
    for large, small in ((attention.k_proj, attention.q_proj), (attention.v_proj, attention.o_proj)):
        large.weight.data *= 2**20
        small.weight.data /= 2**20
    model.save_pretrained(shutil.copytree(tiny_model(), tmp_path / "model"))
    found = load(tmp_path / "model", backend=backend).logits(TOKENS[:20])
    assert relative_error(found, transformers_logits(tiny_model(), TOKENS[:20])) < 2e-3


@pytest.mark.parametrize("change", [{"intermediate_size": 512}, {"vocab_size": 300}, {"num_hidden_layers": 3}])
def test_a_config_that_contradicts_the_tensors_is_refused(tiny_model, backend, tmp_path, change):
    file = shutil.copytree(tiny_model(), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(QuantUIError, match=r"but the config says|lacks the tensor"):
        load(file.parent, backend=backend)


def test_an_activation_that_the_engine_lacks_runs_in_transformers_on_its_kernels(tiny_model):
    library_for(BASELINE)
    folder, tokens = tiny_model(hidden_act="gelu"), list(range(5, 25))
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(load(folder, backend=BASELINE).logits(tokens), wanted.detach(), atol=2e-3, rtol=0)


@pytest.fixture
def rounded_experts(tiny_model, monkeypatch):
    """A Qwen2-MoE whose experts are read as quantized, each at its own width."""
    stored = Checkpoint.linear

    def rounded(checkpoint, name):
        number = re.search(r"experts\.(\d+)", name)
        weight = stored(checkpoint, name)
        return round_to_nearest(weight.float(), IntScheme(STORED_WIDTHS[int(number[1]) % 6], 32)) if number else weight

    monkeypatch.setattr(Checkpoint, "linear", rounded)
    return tiny_model("qwen2_moe", **VARIANTS["qwen2_moe"][1])


def test_quantized_experts(rounded_experts, backend, exact_head):
    model, checkpoint = (
        AutoModelForCausalLM.from_pretrained(rounded_experts, dtype=torch.float32),
        Checkpoint.open(rounded_experts),
    )
    with torch.no_grad():
        unrounded = model(torch.tensor([TOKENS[:24]])).logits[0]
        for index, number in itertools.product(range(2), range(9)):
            name = f"model.layers.{index}.mlp.experts"
            gate, up, down = (checkpoint.dense(f"{name}.{number}.{part}_proj") for part in ("gate", "up", "down"))
            experts = model.get_submodule(name)
            experts.gate_up_proj[number], experts.down_proj[number] = torch.cat([gate, up]), down
        expected = model(torch.tensor([TOKENS[:24]])).logits[0]
    found = load(rounded_experts, backend=backend).logits(TOKENS[:24])
    assert relative_error(found, expected) < 0.3 * relative_error(unrounded, expected)


def test_sequences_in_one_pass_get_the_bits_that_they_get_alone(rounded_experts, backend):
    decoder = open_decoder(Checkpoint.open(rounded_experts), backend, context=64, threads=3)[1]
    prompts = [Step(0, 0, TOKENS[:21], 2), Step(1, 0, TOKENS[30:31], 1), Step(2, 0, TOKENS[40:45], 0)]
    replies = [Step(slot, len(tokens), [7 + slot], 1) for slot, _, tokens, *_ in reversed(prompts)]
    together = np.concatenate([decoder.forward(prompts), decoder.forward(replies)])
    alone = np.concatenate([decoder.forward([step._replace(slot=step.slot + 3)]) for step in prompts + replies])
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize(
    "steps", [[Step(0, 63, [1, 1], 1)], [Step(0, 0, [259], 1)], [Step(0, 0, [1], 2)], [Step(1, 0, [1], 1)] * 2]
)
def test_impossible_steps_never_reach_native_code(tiny_model, steps):
    library_for(BASELINE)
    with pytest.raises(ValueError, match=r"fit|vocabulary|slot"):
        open_decoder(Checkpoint.open(tiny_model()), BASELINE, context=64, threads=1)[1].forward(steps)


def test_a_model_outlives_its_folder_and_reports_a_file_cut_short(tiny_quantized, tmp_path):
    library_for(BASELINE)
    folders = [shutil.copytree(tiny_quantized(), tmp_path / name) for name in ("deleted", "cut")]
    deleted, cut = (load(folder, backend=BASELINE) for folder in folders)
    expected = cut.logits(TOKENS[:5])
    shutil.rmtree(folders[0])
    assert torch.equal(deleted.logits(TOKENS[:5]), expected)
    (folders[1] / "model.safetensors").write_bytes(b"")
    with pytest.raises(QuantUIError, match="not a number"):
        cut.chat("Hi")


def test_many_threads_agree_with_one_and_then_sleep(tiny_quantized):
    library_for(BASELINE)
    one, many = (load(tiny_quantized(), backend=BASELINE, threads=threads) for threads in (1, 24))
    assert torch.equal(one.logits(TOKENS), many.logits(TOKENS))
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05
