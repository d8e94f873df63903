"""What is peculiar to the GGUF files of Qwen3.5, gpt-oss, DeepSeek-V3, GLM and LFM2."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import quantui
from quantui.core.errors import QuantUIError
from quantui.formats.gguf.mixes import usual_bytes
from quantui.models.export import describe_model, runtimes_of
from quantui.models.registry import model_spec
from quantui.sources.gguf_families.family import UnsupportedError
from quantui.sources.gguf_families.registry import family_of
from quantui.sources.source import inspect_source
from tests.formats import vision_cases
from tests.formats.gguf_cases import VOCAB, metadata, program, save_tokenizer, update_json
from tests.formats.gguf_family_cases import CASES, DEEPSEEK, GPT_OSS, QWEN_35, QWEN_EXPERTS, YARN
from tests.formats.test_gguf_converter import convert
from tests.formats.test_gguf_families import PROMPT, error, first_file, in_llama_cpp
from tests.formats.test_mxfp4 import in_mxfp4
from tests.formats.vision_cases import VISION, save_vision_model

QUICK = {"format": "gguf", "samples": 4, "length": 64}
# Wide enough for the K types, and calm enough for 4 bits.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "initializer_range": 0.02}
WIDE_LATENT = WIDE | {"num_key_value_heads": 8, "q_lora_rank": 256}
WIDE_EXPERTS = {"moe_intermediate_size": 256}
WIDER = {
    "lfm2": WIDE | {"intermediate_size": 384},
    "lfm2_moe": WIDE | WIDE_EXPERTS,
    "qwen3_5": WIDE | {"linear_num_value_heads": 8},
    "qwen3_5_moe": WIDE | WIDE_EXPERTS | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "gpt_oss": WIDE,
    "deepseek_v3": WIDE_LATENT | WIDE_EXPERTS,
    "glm4": WIDE,
    "glm4_moe": WIDE | WIDE_EXPERTS,
    "glm4_moe_lite": WIDE_LATENT | WIDE_EXPERTS,
}
# The published configs have these, and the converter needs them.
PUBLISHED = {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0, "first_k_dense_replace": 1}
# The interval says as much, and only the tiny mixture's config has an MLP's width.
NEEDLESS = ("recurrent_layers", "qwen35moe.feed_forward_length")
GLM_TOKENS = ["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"]


def add_drafter(folder):
    """Qwen3.5's block that predicts a further token, which transformers neither makes nor loads."""
    tensors = load_file(file := folder / "model.safetensors")
    drafter = {
        f"mtp.layers.0.{name.partition('.layers.1.')[2]}": tensor.flip(0)
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    norm, generator = drafter["mtp.layers.0.input_layernorm.weight"], torch.Generator().manual_seed(0)
    for own in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        drafter[f"mtp.{own}.weight"] = torch.rand(len(norm), generator=generator).to(norm)
    drafter["mtp.fc.weight"] = torch.randn(len(norm), 2 * len(norm), generator=generator).to(norm) / 20
    save_file({name: tensor.clone() for name, tensor in (tensors | drafter).items()}, file, {"format": "pt"})


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def by_llama_quantize(floats, file, splitting, kind):
    """The converter cannot name the splitting of a tokenizer that was never published."""
    named = ["--override-kv", f"tokenizer.ggml.pre=str:{splitting}"]
    command = [program("llama-quantize", "QUANTUI_TEST_LLAMA"), "--allow-requantize", *named, floats, file, kind, "1"]
    subprocess.run(command, capture_output=True, check=True)
    return file


@torch.no_grad()
def exact_logits(model, ids):
    """The torch backend rounds the K and IQ types to 8 bits, and a random DeltaNet makes much of so little."""
    decoded = quantui.convert(model, f"{model}-decoded", format="float").output
    return AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)(torch.tensor([ids])).logits[0]


def rounded(source, folder, **options):
    """Checks that the result fits its plan, and that llama.cpp runs it as we do."""
    result = quantui.quantize(source, folder, report=False, **QUICK | options)
    assert result.size_bytes <= quantui.plan(source, **QUICK | options).output_bytes
    assert not [warning for warning in result.warnings if "has no place" in warning]
    ids, theirs = in_llama_cpp(min(folder.glob("[!m]*.gguf")), folder.parent)
    ours = exact_logits(folder, ids) if "gguf_type" in options else quantui.load(folder, backend="torch").logits(ids)
    assert error(theirs, ours) < 0.06
    return result, ids, theirs


@pytest.fixture(scope="module")
def converted(tiny_model, tmp_path_factory):
    """A folder for each family, and beside it the file of llama.cpp's converter."""
    root = tmp_path_factory.mktemp("converted")
    for name, wider in WIDER.items():
        case = CASES[name]
        folder = shutil.copytree(tiny_model(case.model_type, vocab_size=VOCAB, **case.settings | wider), root / name)
        save_tokenizer(folder, case.tokenizer, GLM_TOKENS, around="$A" if case.tokenizer == "qwen2" else "<s> $A")
        if "n_routed_experts" in case.settings:
            update_json(folder / "config.json", **PUBLISHED)
        if name.startswith("qwen"):
            add_drafter(folder)
            update_json(folder / "config.json", full_attention_interval=2)
    convert([shutil.copytree(root / "qwen3_5", root / "drafting"), *(root / name for name in WIDER)])
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDER)
def test_we_write_the_converters_settings_and_tensors(converted, tmp_path, name):
    ours = first_file(quantui.convert(converted / name, tmp_path / "out", format="gguf").output)
    keys, theirs = metadata(ours), metadata(converted / f"{name}.gguf")
    expected = {key: value for key, value in theirs.items() if key.startswith(theirs["general.architecture"])}
    expected = {key: value for key, value in expected.items() if value != 0 and not key.endswith(NEEDLESS)}
    assert {key: keys.get(key) for key in expected} == expected
    tensors, theirs = tensors_of(ours), tensors_of(converted / f"{name}.gguf")
    assert tensors.keys() == theirs.keys()
    for own, tensor in theirs.items():
        np.testing.assert_allclose(values(tensors[own]).squeeze(), values(tensor).squeeze(), rtol=1e-5, err_msg=own)


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDER)
def test_q4_k_m_beside_llama_quantizes(converted, tmp_path, name):
    source = converted / name
    theirs = by_llama_quantize(converted / f"{name}.gguf", tmp_path / "theirs.gguf", CASES[name].tokenizer, "Q4_K_M")
    inspected = inspect_source(source)
    usual = usual_bytes("Q4_K_M", describe_model(inspected, model_spec(inspected)))
    assert 0 <= theirs.stat().st_size - usual < 3000
    # The same weights, for which llama.cpp does not round the activations.
    widened = by_llama_quantize(theirs, tmp_path / "widened.gguf", CASES[name].tokenizer, "F32")
    ids, logits = in_llama_cpp(widened, tmp_path)
    assert error(exact_logits(theirs, ids), logits) < 0.01

    result, same_ids, ours = rounded(source, tmp_path / "out", method="gptq", gguf_type="Q4_K_M")
    assert 0.97 * usual < result.size_bytes <= usual
    assert "llama.cpp" in runtimes_of(result.output)
    floats = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        expected, for_theirs = (floats(torch.tensor([each])).logits[0] for each in (same_ids, ids))
    assert error(ours, expected) < 1.25 * error(logits, for_theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rtn"},
        pytest.param({"method": "gptq", "gguf_type": "Q4_K_M"}, marks=pytest.mark.slow),
        pytest.param({"method": "awq", "gguf_type": "Q8_0"}, marks=pytest.mark.slow),
        pytest.param({"method": "gptq", "bits": 8, "from_gguf": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_mxfp4_experts_stay_bit_for_bit(model_copy, tmp_path, options):
    source, options = model_copy("gpt_oss", vocab_size=VOCAB, **GPT_OSS), dict(options)
    save_tokenizer(source)
    floats = in_mxfp4(source)
    if from_gguf := options.pop("from_gguf", False):
        source = shutil.copy(first_file(quantui.convert(source, tmp_path / "exact", format="gguf").output), tmp_path)
    result, _, _ = rounded(source, tmp_path / "out", **options)
    assert any("second time" in warning for warning in result.warnings) == from_gguf  # Its tables are in Q8_0.
    tensors = tensors_of(first_file(result.output))
    for block in range(2):
        both, down = (floats[f"model.layers.{block}.mlp.experts.{own}_proj"].float().mT for own in ("gate_up", "down"))
        for own, expected in (("gate", both[:, ::2]), ("up", both[:, 1::2]), ("down", down)):
            tensor = tensors[f"blk.{block}.ffn_{own}_exps.weight"]
            assert tensor.tensor_type.name == "MXFP4"
            assert np.array_equal(values(tensor), expected)


@pytest.mark.slow
def test_a_file_with_a_drafter_is_read_without_it(converted, tmp_path):
    file = by_llama_quantize(converted / "drafting.gguf", tmp_path / "theirs.gguf", "qwen2", "Q8_0")
    assert "blk.2.nextn.eh_proj.weight" in tensors_of(file)
    ids, logits = in_llama_cpp(file, tmp_path)
    assert error(quantui.load(file, backend="torch").logits(ids), logits) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("experts", [{}, QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}])
def test_qwen_inside_its_vision_model(tmp_path, monkeypatch, experts):
    source, family = tmp_path / "source", "qwen3_5_moe" if experts else "qwen3_5"
    text = VISION["qwen3_5"]["text_config"] | QWEN_35 | experts
    monkeypatch.setitem(VISION, family, VISION["qwen3_5"])
    monkeypatch.setitem(vision_cases._IMAGES, family, {})
    floats = save_vision_model(source, family, text_config=text)
    save_tokenizer(source)
    add_drafter(source)
    result, ids, logits = rounded(source, tmp_path / "out", method="gptq", bits=8)
    with torch.no_grad():
        assert error(logits, floats(torch.tensor([ids])).logits[0]) < 0.1
    assert "multi-token-prediction" in " ".join(result.warnings)
    assert json.loads((result.output / "config.json").read_text())["model_type"] == f"{family}_text"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), [("lfm2_vl", "lfm2"), ("kimi_k25", "deepseek_v3")])
def test_other_text_models_inside_theirs(tiny_model, tmp_path, family, name):
    text = AutoConfig.from_pretrained(tiny_model(CASES[name].model_type, vocab_size=VOCAB, **CASES[name].settings))
    tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=tower)
    floats = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    floats.save_pretrained(source := tmp_path / "source")
    saved = load_file(file := source / "model.safetensors")  # transformers renames the published Kimi's layers.
    renamed = {own.replace("model.blocks.", "model.layers."): each.clone() for own, each in saved.items()}
    save_file(renamed, file, {"format": "pt"})
    save_tokenizer(source)
    _, ids, logits = rounded(source, tmp_path / "out", method="rtn", bits=8)
    with torch.no_grad():
        assert error(logits, floats(torch.tensor([ids])).logits[0]) < 0.1


@pytest.mark.slow
def test_kimi_is_exact_with_the_flags_that_the_plan_names(model_copy, tmp_path, monkeypatch):
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1.0, "beta_slow": 1.0}
    source = model_copy("deepseek_v3", vocab_size=VOCAB, dtype=torch.float32, **DEEPSEEK | {"rope_parameters": rope})
    ids = save_tokenizer(source).encode(PROMPT)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(source)(torch.tensor([ids])).logits[0]
    update_json(source / "config.json", model_type="kimi_k2")
    result = quantui.convert(source, tmp_path / "out", format="gguf")
    assert "`--yarn-beta-fast 1`" in " ".join(result.warnings)
    file = shutil.copy(first_file(result.output), tmp_path)
    assert error(quantui.load(file, backend="torch").logits(ids), expected) < 0.002
    assert error(in_llama_cpp(file, tmp_path)[1], expected) > 0.05
    monkeypatch.setenv("LLAMA_ARG_YARN_BETA_FAST", "1")
    assert error(in_llama_cpp(file, tmp_path)[1], expected) < 0.01


@pytest.mark.slow
def test_gpt_oss_with_its_published_rope(model_copy, tmp_path):
    source = model_copy(
        "gpt_oss", vocab_size=VOCAB, dtype=torch.float32, **GPT_OSS | {"rope_parameters": None, "head_dim": 64}
    )
    ids = save_tokenizer(source).encode(PROMPT)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(source)(torch.tensor([ids])).logits[0]
    result = quantui.convert(source, tmp_path / "out", format="gguf")
    assert "ends of YaRN's ramp" in " ".join(result.warnings)
    file = shutil.copy(first_file(result.output), tmp_path)
    assert error(quantui.load(file, backend="torch").logits(ids), expected) < 0.002
    assert error(in_llama_cpp(file, tmp_path)[1], expected) < 0.01


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lfm2", {"conv_bias": True}, "conv_bias is true"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor is 2.0"),
        ("qwen3_5", {"linear_value_head_dim": 64}, "linear_value_head_dim is 64"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}, "even steps"),
        ("qwen3_5", {"rope_parameters": {"mrope_section": [4, 0, 0]}}, "sections of"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "every other block"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave is false"),
        ("deepseek_v3", {"rope_parameters": YARN}, "mscale"),
        ("deepseek_v3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "linear RoPE"),
        ("deepseek_v3", {"num_hidden_layers": 27}, "in 27 blocks"),
        ("glm4_moe", {"n_shared_experts": 0}, "n_shared_experts is 0"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "dense block after"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(name, settings, message):
    case = CASES[name]
    sizes = {"num_hidden_layers": 2, "head_dim": 32, "hidden_size": 128, "num_attention_heads": 4}
    config = AutoConfig.for_model(case.model_type, **json.loads(json.dumps(sizes | case.settings | settings))).to_dict()
    with pytest.raises(UnsupportedError, match=message):
        family_of(config).keys(config | {"max_positions": 512})


@pytest.mark.slow
def test_the_plan_gives_the_refusal(model_copy):
    with pytest.raises(QuantUIError, match=r"cannot write a gpt-oss model whose swiglu_limit is 5\.0 as GGUF"):
        quantui.plan(model_copy("gpt_oss", swiglu_limit=5.0, **GPT_OSS), format="gguf")
