"""Anyone's GGUF file: against the `gguf` package, transformers and llama.cpp, and damaged."""

import math
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from quantui.backends.footprint import chat_bytes
from quantui.backends.native_weights import native_linear
from quantui.core.errors import QuantUIError
from quantui.formats.reader import Checkpoint
from quantui.jobs.results import add_result, delete_result, list_missing
from quantui.models.registry import model_spec
from quantui.models.running_types import running_bytes
from quantui.models.tensors import read_linear
from quantui.planning.suggestions import offers_for
from quantui.sources.gguf_header import read_gguf_header
from quantui.sources.source import inspect_source
from tests.formats.gguf_by_hand import QUANTIZED_TYPES, contents, number, random_blocks, text, write
from tests.formats.gguf_cases import LLAMA3, TEXT, gguf_file, program
from tests.formats.test_llama_cpp import llama_server

WIDE = {"hidden_size": 256, "head_dim": 64}
TOKENS = torch.randint(3, 259, (48,), generator=torch.Generator().manual_seed(0)).tolist()
DOWN = "blk.1.ffn_down.weight"


def run(name, *arguments):
    subprocess.run([program(name, "QUANTUI_TEST_LLAMA"), *arguments], capture_output=True, check=True)


def typed(kinds):
    return [word for pair in kinds.items() for word in ("--tensor-type", "=".join(pair))]


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def original(tiny_model):
    return tiny_model("llama", rope_parameters=LLAMA3, **WIDE)


@pytest.fixture(scope="module")
def floats(original, tmp_path_factory):
    return gguf_file(quantui.convert(original, tmp_path_factory.mktemp("floats"), format="gguf").output)


@pytest.fixture(scope="module")
def theirs(floats, tmp_path_factory):
    """By llama-quantize, alone in its folder."""
    file = tmp_path_factory.mktemp("theirs") / "Tiny-Q4_K_M.gguf"
    kinds = {"attn_q": "q3_k", "attn_k": "iq4_xs", "attn_output": "q5_1", "ffn_gate": "q2_k", "ffn_up": "q5_k"}
    run("llama-quantize", *typed(kinds), floats, file, "Q4_K_M", "1")
    return file


@pytest.fixture(scope="module")
def parts(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    run("llama-gguf-split", "--split-max-tensors", "8", "--no-tensor-first-split", theirs, folder / "Tiny-Q3_K")
    return sorted(folder.iterdir())


@torch.no_grad()
def test_every_type_has_the_gguf_packages_values_and_runs(tiny_model, tmp_path):
    source = tiny_model("qwen2", num_hidden_layers=4, **WIDE)
    keys, tensors = contents(gguf_file(quantui.convert(source, tmp_path / "floats", format="gguf").output))
    model, names = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 4),
    )
    matrices = {name.removesuffix(".weight"): each for name, each in model.named_parameters() if each.ndim == 2}
    assert len(matrices) > len(QUANTIZED_TYPES) > 20
    for seed, (module, weight) in enumerate(matrices.items()):
        kind = QUANTIZED_TYPES[(seed + 7) % len(QUANTIZED_TYPES)]
        tensors[f"{names.get_name(module)}.weight"] = blocks = random_blocks(kind, *weight.shape, seed)
        weight.copy_(torch.from_numpy(gguf.dequantize(*blocks)))
    checkpoint, rows = (
        Checkpoint.open(file := write(tmp_path / "m.gguf", keys, tensors)),
        torch.tensor([[5, 0], [5, 99]]),
    )
    held = 0
    for module, weight in matrices.items():
        assert torch.equal(checkpoint.dense(module), weight)
        assert torch.equal(checkpoint.rows(module, rows), weight[rows])
        running = read_linear(checkpoint, module, weight.shape)
        assert error(running.dequantize(), weight) < 0.008
        assert torch.equal(native_linear(checkpoint, module, weight.shape).dequantize(), weight)
        held += running.scheme.nbytes(running.shape)
    assert running_bytes(checkpoint.source, "torch") == pytest.approx(held, rel=0.02)
    expected = model(torch.tensor([TOKENS])).logits[0]
    for backend, tolerance in (("torch", 0.05), ("auto", 0.1)):
        assert error(quantui.load(file, backend=backend).logits(TOKENS), expected) < tolerance


def test_llama_quantizes_file_gives_llama_cpps_probabilities(theirs, tmp_path):
    shutil.copy(theirs, tmp_path)
    assert_runs_as_in_llama_cpp(theirs, tmp_path)


@pytest.mark.slow
def test_its_codebook_types_have_the_values_that_llama_cpp_decodes(floats, tmp_path):
    (prose := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    importance, file, widened = tmp_path / "imatrix.gguf", tmp_path / "m.gguf", tmp_path / "widened" / "m.gguf"
    run("llama-imatrix", "-m", floats, "-f", prose, "-o", importance, "-c", "64", "-t", "1")
    kinds = {"attn_q": "IQ1_S", "attn_k": "IQ1_M", "attn_v": "IQ2_XXS", "attn_output": "IQ2_XS"}
    kinds |= {"ffn_gate": "IQ2_S", "ffn_up": "IQ3_XXS", "ffn_down": "IQ3_S"}
    run("llama-quantize", "--imatrix", importance, *typed(kinds), floats, file, "IQ4_NL", "1")
    widened.parent.mkdir()
    run("llama-quantize", "--allow-requantize", file, widened, "F32", "1")
    ours, decoded = Checkpoint.open(file), Checkpoint.open(widened)
    assert {info.dtype for info in ours.tensors.values()} >= {*kinds.values()}
    assert all(torch.equal(ours.tensor(name), decoded.tensor(name)) for name in decoded.tensors)
    assert_runs_as_in_llama_cpp(file, widened.parent)  # With blocks, llama.cpp would round its activations too.
    with pytest.raises(QuantUIError, match="an importance matrix"):
        inspect_source(importance)


def assert_runs_as_in_llama_cpp(file, served_folder):
    ours, errors = quantui.load(file, backend="torch").logits(TOKENS).log_softmax(-1), []
    with llama_server(served_folder) as ask:
        for length in (16, 32, 48):
            reply = ask("completion", prompt=TOKENS[:length], n_predict=1, n_probs=20, logit_bias=[["a", 100]])
            top = reply["completion_probabilities"][0]["top_logprobs"]
            errors += [abs(each["logprob"] - float(ours[length - 1, each["id"]])) for each in top]
    assert sum(errors) / len(errors) < 0.06


def test_any_part_a_folder_a_tag_or_a_file_with_no_suffix_names_the_model(theirs, parts, tmp_path):
    shutil.copytree(parts[0].parent, tmp_path / "Q3_K")
    for name in (theirs.name, "mmproj-Q4_K_M.gguf", "sha256-0a"):
        shutil.copy(theirs, tmp_path / name)
    whole = Checkpoint.open(theirs)
    named = {parts[1]: len(parts), parts[0].parent: len(parts), f"{tmp_path}:q3_k": len(parts)}
    for name, count in (named | {tmp_path: 1, tmp_path / "sha256-0a": 1}).items():
        found = Checkpoint.open(name)
        assert len(found.source.weight_files()) == count
        assert (found.config, inspect_source(found.name).gguf) == (whole.config, found.source.gguf)
        assert all(torch.equal(found.tensor(tensor), whole.tensor(tensor)) for tensor in whole.tensors)
    assert [each.name for each in offers_for(f"{tmp_path}/t", True).items if each.is_model] == [
        str(tmp_path / theirs.name)
    ]


def test_another_models_files_beside_it_are_not_used(theirs, tiny_model, floats, tmp_path):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "m")
    shutil.copy(floats.with_name("Modelfile"), folder)
    for _ in ("with its weights", "without"):
        assert inspect_source(shutil.copy(theirs, folder)).config == inspect_source(theirs).config
        (folder / "model.safetensors").unlink(missing_ok=True)
    assert inspect_source(floats).folder == floats.parent
    several = shutil.copytree(floats.parent, tmp_path / "several")
    assert add_result(shutil.copy(theirs, several)).path == several / theirs.name


def test_only_the_chosen_file_is_downloaded_and_only_when_it_is_needed(
    hub, theirs, parts, floats, tmp_path, monkeypatch
):
    hub.models["a/b"] = repo = shutil.copytree(parts[0].parent, tmp_path / "repo" / "Q3_K").parent
    shutil.copy(theirs, repo), shutil.copy(floats, repo / "Tiny-BF16.gguf")
    (repo / "config.json").write_text('{"model_type": "llama"}')
    for typed in ("a/b", "hf.co/a/b:q4_k_m", f"a/b/{theirs.name}"):
        assert inspect_source(typed).gguf.name == theirs.name
    assert quantui.plan("a/b:BF16").can_quantize
    assert [each.name for each in offers_for("a/b:q", False).items] == ["a/b:Q3_K", "a/b:Q4_K_M"]
    with pytest.raises(QuantUIError, match=r"no GGUF models named 'Q8_0'. Choose one of Q3_K, BF16, Q4_K_M"):
        quantui.load("a/b:Q8_0")
    assert [file for file in hub.downloads if "Q3_K" not in file] == ["config.json"]
    expected = quantui.load(theirs).logits(TOKENS)
    assert torch.equal(quantui.load("a/b:Q3_K").logits(TOKENS), expected)
    assert set(hub.downloads) == {"config.json", *(f"Q3_K/{part.name}" for part in parts)}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(quantui.load("a/b:Q3_K").logits(TOKENS), expected)


def test_it_is_scored_against_the_original_that_it_names(hub, theirs, original, tmp_path):
    hub.models["lab/Tiny"], (keys, tensors), few = original, contents(theirs), {"windows": 1, "length": 64}
    with pytest.raises(QuantUIError, match=r"does not say what it was made from. Name its original with --source"):
        quantui.evaluate(theirs)
    keys |= {
        "general.base_model.count": number(1),
        "general.base_model.0.repo_url": text("https://huggingface.co/lab/Tiny"),
    }
    with pytest.raises(QuantUIError, match="names lab/Tiny as its base, which may be what its original was trained"):
        quantui.evaluate(write(tmp_path / "Tiny-Instruct-Q4_K_M.gguf", keys, tensors))
    report = quantui.evaluate(write(tmp_path / theirs.name, keys, tensors), **few)
    with torch.no_grad():
        as_floats = quantui.convert(theirs, tmp_path / "floats", format="float").output
        logits = AutoModelForCausalLM.from_pretrained(as_floats, dtype=torch.float32)(torch.tensor([TOKENS])).logits
    assert error(quantui.load(theirs, backend="torch").logits(TOKENS), logits[0]) < 0.05
    assert 0 < report.kl == pytest.approx(quantui.evaluate(as_floats, original, **few).kl, rel=1e-3)


def test_a_table_without_its_spare_rows_is_scored_and_other_tokens_are_not(tiny_model, tmp_path):
    original, few = tiny_model(vocab_size=288), {"windows": 1, "length": 64}
    keys, tensors = contents(gguf_file(quantui.convert(original, tmp_path / "floats", format="gguf").output))
    tokens, types = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type"))
    keys |= {key: (keys[key][0][:272], *keys[key][1:]) for key in (tokens, types)}
    tables = tensors.keys() & {"token_embd.weight", "output.weight"}
    tensors |= {name: (tensors[name][0][:272], tensors[name][1]) for name in tables}
    assert quantui.evaluate(write(tmp_path / "cut.gguf", keys, tensors), original, **few).kl < 1e-6
    keys[tokens] = keys[tokens][0][::-1], *keys[tokens][1:]
    with pytest.raises(QuantUIError, match="have different vocabularies"):
        quantui.evaluate(write(tmp_path / "other.gguf", keys, tensors), original, **few)


def test_it_is_a_source_to_quantize(floats, original, tmp_path):
    lone, options = shutil.copy(floats, tmp_path), {"method": "rtn", "bits": 8, "report": False}
    first, second = (
        quantui.quantize(each, tmp_path / f"{at}", **options).output for at, each in enumerate((lone, original))
    )
    assert error(*(quantui.load(each, backend="torch").logits(TOKENS) for each in (first, second))) < 1e-3


@pytest.mark.parametrize("kind", ["IQ3_M", "Q5_K_M"])
def test_the_plan_counts_the_weights_as_chat_holds_them(original, floats, tmp_path, kind):
    spec, planned = model_spec(inspect_source(original)), quantui.plan(original, gguf_type=kind, context=2)
    weights = sum(map(math.prod, spec.linear_shapes().values())) + spec.vocab * spec.hidden
    counted = planned.chat_peak_bytes - chat_bytes(spec, None, 2, "auto") + 2 * weights
    run("llama-quantize", floats, file := tmp_path / "m.gguf", kind, "1")
    held = running_bytes(source := inspect_source(file)) - source.tensors["model.embed_tokens.weight"].nbytes
    assert counted == pytest.approx(held, rel=0.1)


def test_it_is_listed_where_it_lies(parts, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTUI_HOME", str(tmp_path / "home"))
    folder = shutil.copytree(parts[0].parent, tmp_path / "m")
    listed = add_result(folder / parts[1].name)
    assert (listed.name, listed.path, listed.format) == ("Tiny-Q3_K", folder / parts[0].name, "gguf")
    assert listed.size_bytes == sum(part.stat().st_size for part in parts)
    moved = folder.rename(tmp_path / "moved")
    assert [each.problem[:16] for each in list_missing()] == ["Its file is gone"]
    delete_result(add_result(moved).name)
    assert (list_missing(), len(list(moved.iterdir()))) == ([], len(parts))


def test_damaged_bytes_are_named(theirs, tmp_path):
    whole, header = theirs.read_bytes(), read_gguf_header(theirs)
    axes = whole.index(DOWN.encode()) + len(DOWN)
    kind, offset, tokens = axes + 20, axes + 24, whole.index(b"ggml.tokens") + 11

    def put(at, layout, *values):
        return whole[:at] + struct.pack(layout, *values) + whole[at + struct.calcsize(layout) :]

    cases = [
        (whole[:-100], "it ends inside"),
        *((whole[:length], "no whole GGUF header") for length in (0, 20, 1000, header.length - 1)),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>" + whole, "does not start as a GGUF file"),
        (put(4, ">I", 3), "big-endian"),
        (put(4, "<I", 1), "version 1"),
        (put(8, "<Q", 1 << 60), "counts .* tensors"),
        (put(16, "<Q", 1 << 60), "counts .* keys"),
        (put(24, "<Q", 1 << 62), "no whole GGUF header"),
        (put(tokens, "<I", 77), "a value of type 77"),
        (put(tokens + 8, "<Q", 1 << 40), "counts .* items"),
        (put(axes, "<I", 1 << 30), "counts .* axes"),
        (put(axes + 4, "<Q", 255), "not whole blocks"),
        (put(axes + 12, "<Q", 1 << 60), "it ends inside"),
        (put(kind, "<I", 999), "the type 999"),
        (put(kind, "<I", gguf.GGMLQuantizationType.Q8_K), "the type Q8_K"),
        (put(offset, "<Q", 0), "does not start where"),
        (put(offset, "<Q", 1 << 63), "does not start where"),
        (whole.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "is that of two"),
        (put(header.tensors["blk.0.ffn_up.weight"].offset, "<e", math.nan), "up_proj holds NaN"),
    ]
    for content, message in cases:
        (file := tmp_path / "m.gguf").write_bytes(content)
        with pytest.raises(QuantUIError, match=message):
            quantui.load(file)


def test_wrong_keys_and_tensors_are_named(theirs, tmp_path):
    keys, tensors = contents(theirs)
    nan_scale = random_blocks(gguf.GGMLQuantizationType.Q8_0, 256, 256)
    nan_scale[0][7, :2] = 255
    cases = [
        ({"general.architecture": text("next-year")}, {}, "next-year"),
        ({"general.type": text("adapter")}, {}, "an adapter"),
        ({"general.type": text("imatrix")}, {}, "an importance matrix"),
        ({"llama.embedding_length": None}, {}, "embedding_length"),
        ({"llama.block_count": text("two")}, {}, "malformed"),
        ({"llama.block_count": number(4_000_000_000)}, {}, "from 1 to 1,024 blocks"),
        ({"llama.block_count": number(1)}, {}, r"blk\.1\."),
        ({"llama.attention.head_count": number(0)}, {}, "malformed|heads"),
        ({"llama.attention.layer_norm_rms_epsilon": number(math.nan)}, {}, "malformed"),
        ({}, {"token_embd.weight": None}, "no table token_embd"),
        ({}, {DOWN: None}, "lacks"),
        ({}, {DOWN: (tensors[DOWN][0][:128], tensors[DOWN][1])}, r"\[128, 256\]"),
        ({}, {"output_norm.weight": (np.ones(256, np.int32), None)}, "I32"),
        ({}, {"blk.0.unheard_of.weight": (np.ones(4, np.float32), None)}, "unheard_of"),
        ({}, {DOWN: nan_scale}, "down_proj holds NaN"),
    ]
    for own_keys, own_tensors, message in cases:
        with pytest.raises(QuantUIError, match=message):
            quantui.load(write(tmp_path / "m.gguf", keys | own_keys, tensors | own_tensors))


def test_what_is_no_model_or_cannot_be_done_is_named(theirs, tmp_path):
    with pytest.raises(QuantUIError, match="is Q3_K, which converts only to floats"):
        quantui.convert(theirs, tmp_path / "out", format="gguf")
    with pytest.raises(QuantUIError, match="There is no file"):
        inspect_source(tower := tmp_path / "vision" / "mmproj-F16.gguf")
    write(tower, {"general.architecture": text("clip")}, {"v.post_ln.weight": (np.ones(8, np.float32), None)})
    for named in (tower, tower.parent):
        with pytest.raises(QuantUIError, match=r"mmproj-F16\.gguf is a vision tower"):
            inspect_source(named)


def test_parts_that_do_not_belong_together_are_named(parts, tmp_path):
    folder = shutil.copytree(parts[0].parent, tmp_path / "m")
    for renamed in (parts[0], parts[1]):
        with pytest.raises(QuantUIError, match="the name that it came with"):
            inspect_source(shutil.copy(renamed, tmp_path / "whole.gguf"))
    (folder / parts[2].name).unlink()
    with pytest.raises(QuantUIError, match=f"lacks {parts[2].name}"):
        inspect_source(folder)
    shutil.copy(parts[1], folder / parts[2].name)
    with pytest.raises(QuantUIError, match=r"damaged|the name that it came with"):
        inspect_source(folder)


def test_a_file_put_beside_a_result_does_not_take_its_place(original, theirs, tmp_path):
    ours = gguf_file(quantui.quantize(original, tmp_path, method="rtn", format="gguf", report=False).output)
    shutil.copy(theirs, tmp_path)
    with pytest.raises(QuantUIError, match="holds 2 GGUF models"):
        inspect_source(tmp_path)
    assert inspect_source(f"{tmp_path}:Q4_0").gguf == ours


@pytest.mark.parametrize("name", ["MTP-Tiny", "Tiny-Imatrix"])
def test_a_result_is_never_named_as_what_is_no_model(hub, original, tmp_path, name):
    hub.models[f"owner/{name}"] = original
    file = gguf_file(quantui.convert(f"owner/{name}", tmp_path / "out", format="gguf").output)
    assert file.name.startswith("Llama-")
    assert inspect_source(file.parent).gguf == file
