"""Our GGUF files, read by the `gguf` package, by transformers and by ourselves."""

import json
import shutil
import subprocess
import sys

import gguf
import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantui
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.models.families.llama import describe
from tests.formats.by_hand import save_random
from tests.formats.gguf_cases import LLAMA3, STRETCHED, VOCAB, gguf_file, metadata, save_tokenizer, update_json
from tests.tiny_models import CHAT_TEMPLATE, byte_tokenizer

TOKENS = torch.randint(259, (64,), generator=torch.Generator().manual_seed(0))
QUICK = {"method": "rtn", "format": "gguf", "samples": 4, "length": 128, "report": False}


def assert_holds_the_linears_of(folder, source, kinds):
    """For a family whose rows llama.cpp leaves in order."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(gguf_file(folder)).tensors}
    names, ours, original = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2), *map(Checkpoint.open, (folder, source))
    found = set()
    for module in describe(ours.config).linear_shapes():
        tensor = stored[f"{names.get_name(module)}.weight"]
        assert torch.equal(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), original.dense(module))
        assert torch.equal(ours.dense(module), original.dense(module))
        found.add(tensor.tensor_type.name)
    assert (found, stored["token_embd.weight"].tensor_type.name) == (kinds, "Q8_0")


@pytest.mark.parametrize(("bits", "asymmetric", "kind"), [(4, False, "Q4_0"), (4, True, "Q4_1"), (8, False, "Q8_0")])
def test_codes_are_unchanged_and_the_size_is_planned(tiny_model, tiny_quantized, tmp_path, bits, asymmetric, kind):
    options = QUICK | {"bits": bits, "asymmetric": asymmetric}
    result = quantui.quantize(tiny_model("qwen2"), tmp_path, **options)
    assert result.warnings == []
    assert_holds_the_linears_of(tmp_path, tiny_quantized("qwen2", bits, 32, asymmetric), {kind})
    assert result.size_bytes == gguf_file(tmp_path).stat().st_size
    assert result.size_bytes <= quantui.plan(tiny_model("qwen2"), **options).output_bytes <= 1.01 * result.size_bytes


@pytest.mark.parametrize(
    ("bits", "symmetric", "kind"),
    [(2, True, "Q4_0"), (3, False, "Q4_0"), (4, False, "Q5_0"), (5, True, "Q5_0"), (6, False, "Q8_0"), (8, False, "")],
)
def test_other_tools_weights_take_the_narrowest_exact_type(tiny_model, tmp_path, bits, symmetric, kind):
    source, settings = tmp_path / "m", {"quant_method": "gptq", "bits": bits, "group_size": 64}
    save_random(tiny_model("qwen2"), source, settings, "gptq", bits=bits, group_size=64, symmetric=symmetric)
    if not kind:
        with pytest.raises(QuantUIError, match="no GGUF type holds exactly"):
            quantui.convert(source, tmp_path / "out", format="gguf")
        return
    result = quantui.convert(source, tmp_path / "out", format="gguf")
    assert_holds_the_linears_of(result.output, source, {kind})
    assert len(result.warnings) == (bits != 5)


def test_a_plain_name_takes_only_plain_types(tiny_model, tmp_path):
    assert quantui.quantize(tiny_model(), tmp_path, gguf_type="Q5_0", **QUICK).warnings == []
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(gguf_file(tmp_path)).tensors}
    assert {"F32", "Q5_0"} <= kinds <= {"F32", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("mistral", {}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {"head_dim": 128})],
)
@torch.no_grad()
def test_transformers_and_our_backends_run_the_same_model(tiny_quantized, tmp_path, family, overrides):
    source = tiny_quantized(family, **overrides)
    file = gguf_file(quantui.convert(source, tmp_path, format="gguf").output)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    expected = model(TOKENS[None]).logits[0]
    before = quantui.load(source, backend="torch").logits(TOKENS.tolist())
    assert (before - expected).norm() < 0.03 * expected.norm()  # Only the tables were rounded.
    for path, backend, tolerance in ((file, "torch", 2e-3), (tmp_path, "auto", 0.1)):
        found = quantui.load(path, backend=backend).logits(TOKENS.tolist())
        assert (found - expected).norm() < tolerance * expected.norm()


def test_a_result_is_scored_chatted_with_and_converted_back(tiny_model, tmp_path):
    source = tiny_model(attention_bias=True, mlp_bias=True)
    result = quantui.quantize(source, tmp_path / "gguf", **QUICK | {"method": "gptq", "bits": 8, "report": True})
    assert 0 < result.report.kl < 1e-3
    assert quantui.evaluate(gguf_file(result.output), windows=8).kl == pytest.approx(result.report.kl)
    assert len(quantui.load(result.output).chat("Hi", max_tokens=3, temperature=0).tokens) == 3
    checkpoint, rows = Checkpoint.open(result.output), TOKENS.view(4, -1)
    assert torch.equal(checkpoint.rows("model.embed_tokens", rows), checkpoint.dense("model.embed_tokens")[rows])
    back = quantui.convert(result.output, tmp_path / "back").output
    assert not (back / "Modelfile").exists()
    assert quantui.evaluate(back, windows=8).kl == pytest.approx(result.report.kl)


def test_a_float_model_converts_with_nothing_rounded(tiny_model, tmp_path):
    source = Checkpoint.open(tiny_model(attention_bias=True))
    converted = Checkpoint.open(quantui.convert(source.folder, tmp_path, format="gguf").output)
    assert converted.tensors.keys() == source.tensors.keys()
    assert all(torch.equal(converted.tensor(name).float(), source.tensor(name).float()) for name in source.tensors)


def test_the_tokenizer_and_template_go_with_it(model_copy, tmp_path):
    source = model_copy(vocab_size=288)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    file = gguf_file(quantui.quantize(source, tmp_path / "out", **QUICK).output)
    keys = {name.rpartition(".")[2]: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    assert keys["tokens"][:259] == byte_tokenizer().convert_ids_to_tokens(list(range(259)))
    alone = shutil.copy(file, tmp_path)
    read = AutoTokenizer.from_pretrained(tmp_path, gguf_file=alone)
    assert read.encode("<|im_start|>It's 你") == byte_tokenizer().encode("<|im_start|>It's 你")
    assert keys["token_type"] == [3] * 3 + [1] * 256 + [5] * 29
    assert (keys["pre"], keys["chat_template"], keys["add_bos_token"]) == ("gpt-2", CHAT_TEMPLATE, False)
    assert (keys["eos_token_id"], keys["eot_token_id"]) == (2, 0)
    first, template, *stops = (file.parent / "Modelfile").read_text(encoding="utf-8").splitlines()
    assert first == "FROM ./Llama-369K-Q4_0.gguf"
    assert '{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}' in template
    assert stops == ['PARAMETER stop "<|im_end|>"', 'PARAMETER stop "<|endoftext|>"']


@pytest.mark.parametrize("opening", ["{{ messages | length }}", "{{ strftime_now('%Y') | int - 1 }}"])
def test_a_template_that_ollama_cannot_follow_is_left_out_and_said_so(model_copy, tmp_path, opening):
    source = model_copy()
    (source / "chat_template.jinja").write_text(opening + CHAT_TEMPLATE)
    result = quantui.convert(source, tmp_path / "out", format="gguf")
    assert ["no simple form for Ollama" in warning for warning in result.warnings] == [True]
    assert "TEMPLATE" not in (result.output / "Modelfile").read_text()
    assert "Ollama" not in (result.output / "README.md").read_text()


def test_smollm_keeps_the_splitting_that_the_converter_names(model_copy, tmp_path):
    source = model_copy()
    words = json.loads((source / "tokenizer.json").read_text())["pre_tokenizer"]
    steps = [{"type": "Digits", "individual_digits": True}, words]
    update_json(source / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    update_json(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    keys = metadata(gguf_file(quantui.convert(source, tmp_path / "out", format="gguf").output))
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.add_space_prefix"]) == ("smollm", False)


def test_settings_that_gguf_cannot_hold_are_named(model_copy, tmp_path):
    source = model_copy()
    update_json(source / "generation_config.json", no_repeat_ngram_size=3, typical_p=1.0, num_beams=2, do_sample=False)
    result = quantui.convert(source, tmp_path / "out", format="gguf")
    assert ["model's no_repeat_ngram_size, num_beams." in warning for warning in result.warnings] == [True]
    assert metadata(gguf_file(result.output))["general.sampling.temp"] == 0


def test_no_local_name_is_in_the_file_or_the_modelfile(model_copy, tmp_path):
    (tmp_path / "secret-client").mkdir()
    source = model_copy(config={"_name_or_path": "secret-run"}).rename(tmp_path / "secret-client" / "secret-7B")
    (source / "README.md").write_text(
        "---\nlicense: mit\nmodel_name: secret-7B\n"
        "base_model: [/home/secret/base, some-lab/base, secret-client/base]\n"
        "datasets: [secret-client/rows, secret.jsonl]\n"
        "tags: [secret-run, 'base_model:adapter:/home/secret/base']\n---\n"
    )
    file = gguf_file(quantui.convert(source, tmp_path / "secret-out", format="gguf").output)
    assert b"secret" not in (file.name.encode() + file.read_bytes() + file.with_name("Modelfile").read_bytes()).lower()
    keys = metadata(file)
    assert (keys["general.name"], keys["general.license"]) == ("Llama 362K", "mit")
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/some-lab/base"


@pytest.mark.parametrize(
    ("rope", "context"),
    [({"rope_type": "yarn"}, 512), ({"rope_type": "linear"}, 512), ({"rope_type": "dynamic"}, 128)],
)
def test_the_context_is_as_far_as_llama_cpp_follows_the_scaling(model_copy, tmp_path, rope, context):
    source = model_copy(config={"max_position_embeddings": 128, "rope_parameters": rope | {"factor": 4.0}})
    keys = metadata(gguf_file(quantui.convert(source, tmp_path / "out", format="gguf").output))
    assert keys["llama.context_length"] == context
    assert keys.get("llama.rope.scaling.original_context_length") == {"yarn": 128}.get(rope["rope_type"])


@pytest.mark.parametrize(("full_blocks", "context"), [(1, 64), (2, 4096)])
def test_the_context_is_the_window_if_a_block_has_one(model_copy, tmp_path, full_blocks, context):
    window = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": full_blocks, "layer_types": None}
    result = quantui.convert(model_copy("qwen2", config=window), tmp_path / "out", format="gguf")
    assert metadata(gguf_file(result.output))["qwen2.context_length"] == context


@pytest.mark.parametrize(
    ("family", "overrides", "claimed"),
    [
        ("mistral", {"head_dim": 64}, True),
        ("qwen3", {"head_dim": 128}, True),
        ("qwen3", {}, False),
        ("llama", {"attention_bias": True}, False),
        ("llama", {"rope_parameters": LLAMA3}, False),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | STRETCHED}, False),
    ],
)
@torch.no_grad()
def test_the_card_names_transformers_only_if_it_runs_the_same_model(tiny_model, tmp_path, family, overrides, claimed):
    source = tiny_model(family, **overrides)
    file = gguf_file(quantui.convert(source, tmp_path, format="gguf").output)
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(TOKENS[None]).logits
    try:
        found = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)(TOKENS[None])
        agrees = torch.allclose(found.logits, expected, atol=1e-3)
    except RuntimeError:  # The shapes do not fit.
        agrees = False
    assert agrees == claimed == ("transformers" in (tmp_path / "README.md").read_text())


def test_the_plan_reads_the_tokenizer_without_torch(model_copy):
    source = model_copy(vocab_size=VOCAB)
    save_tokenizer(source, added=[AddedToken("<sep>", lstrip=True)])
    code = "import sys, quantui\ntry: quantui.plan(sys.argv[1], format='gguf')\nfinally: print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, source], capture_output=True, text=True, check=False)
    assert done.stdout == "False\n"
    assert "sets lstrip on the token '<sep>'" in done.stderr


def test_more_end_tokens_than_llama_cpp_takes_are_refused_until_they_are_fewer(model_copy):
    source = model_copy()
    update_json(source / "generation_config.json", eos_token_id=list(range(10, 16)))
    with pytest.raises(QuantUIError, match=r"has 7 end tokens.*shorten eos_token_id"):
        quantui.plan(source, format="gguf")
    update_json(source / "generation_config.json", eos_token_id=list(range(10, 15)))
    assert quantui.plan(source, format="gguf").can_quantize


@pytest.mark.parametrize(
    ("config", "tokenizer", "options", "message"),
    [
        ({}, {}, {"bits": 3}, "3-bit weights. Use 4 or 8 bits"),
        ({}, {}, {"bits": 8, "asymmetric": True}, "asymmetric 8-bit weights. Use 4 bits"),
        ({}, {}, {"target_size": "1MB", "asymmetric": True}, "Leave out the asymmetric option"),
        ({"hidden_act": "gelu"}, {}, {}, "the gelu activation"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, {}, "longrope RoPE scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, {}, {}, "yarn RoPE scaling"),
        ({}, {"pre_tokenizer": {"type": "Whitespace"}}, {}, "would then read other tokens"),
        ({}, {"model": {}}, {}, "cannot be loaded"),
    ],
)
def test_the_plan_refuses_what_llama_cpp_would_get_wrong(hub, model_copy, config, tokenizer, options, message):
    hub.models["owner/tiny"] = folder = model_copy(config=config)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text()) | tokenizer))
    with pytest.raises(QuantUIError, match=message):
        quantui.plan("owner/tiny", format="gguf", **options)
    assert "model.safetensors" not in hub.downloads
