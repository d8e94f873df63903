"""Whole jobs in GGUF's types, beside llama-quantize, the `gguf` package and llama.cpp."""

import re
import shutil
import subprocess
from collections import defaultdict

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from quantui.backends import library
from quantui.core.errors import QuantUIError
from quantui.core.weights import QuantizedWeight
from quantui.formats.destination import PARTIAL
from quantui.formats.gguf import sizes
from quantui.formats.gguf.writer import GgufWriter
from quantui.formats.reader import Checkpoint
from tests.formats.gguf_cases import gguf_file, program
from tests.formats.gguf_family_cases import QWEN_EXPERTS, WIDE
from tests.formats.test_gguf_families import error, first_file, in_llama_cpp
from tests.pipeline.test_resume import contents, power_cuts

QUICK = {"effort": "fast", "samples": 4, "length": 64, "report": False}
# llama.cpp keeps the rows of these families in order. 256 does not divide the experts' width, or any of narrow's.
MODELS = {
    "tied": ("qwen2", WIDE | {"tie_word_embeddings": True}),
    "mixture": ("qwen3_moe", WIDE | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "narrow": ("qwen2", {"intermediate_size": 160}),
}
JOBS = [pytest.param("tied", "gptq", ["IQ3_M"], id="one size")] + [
    pytest.param(model, method, ["Q2_K", "IQ3_M", "Q4_K_M"], marks=pytest.mark.slow, id=f"{model}-{method}")
    for model in MODELS
    for method in ("gptq", "awq", "rtn")
]


@pytest.fixture
def source_of(tiny_model):
    # llama-results runs out of room for its own output unless 4 divides the vocabulary.
    return lambda model: tiny_model(MODELS[model][0], vocab_size=260, **MODELS[model][1])


@pytest.fixture
def rounded(monkeypatch):
    """Each size's weights as the block loop went on with them, by module."""
    weights, add = defaultdict(dict), GgufWriter.add

    def watched(writer, tensors):
        for name, tensor in tensors.items():
            if isinstance(tensor, QuantizedWeight):
                weights[writer._model.size_name][name.removesuffix(".weight")] = tensor.dequantize()
        add(writer, tensors)

    monkeypatch.setattr(GgufWriter, "add", watched)
    return weights


def matrices(*files):
    found = (tensor for file in files for tensor in gguf.GGUFReader(file).tensors)
    return {each.name: each for each in found if len(each.shape) > 1 and "ffn_gate_inp" not in each.name}


def assert_decodes_to(weights, *files):
    """Also as we read it, which is what a job scores."""
    stored, ours, seen = matrices(*files), Checkpoint.open(files[0]), set()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 2), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for module, weight in weights.items():
        expert = re.search(r"(?<=experts)\.(\d+)", module)
        name = names[0].get_name(re.sub(r"(?<=experts)\.\d+", "", module)) or names[1].get_name(module)
        seen.add((tensor := stored[f"{name}.weight"]).name)
        decoded = gguf.dequantize(tensor.data[int(expert[1])] if expert else tensor.data, tensor.tensor_type)
        assert torch.equal(torch.tensor(decoded), weight), module
        assert torch.equal(ours.dense(module), weight), module
    assert seen == stored.keys()


def logits_of_both(file, scratch):
    tokens, theirs = in_llama_cpp(file, scratch)
    return tokens, theirs, quantui.load(file, backend="torch").logits(tokens)


@pytest.mark.parametrize(("model", "method", "names"), JOBS)
@torch.no_grad()
def test_a_name_beats_llama_quantize_in_no_more_bytes_and_every_reader_gets_the_same_model(
    source_of, rounded, tmp_path, model, method, names
):
    source = source_of(model)
    result = quantui.quantize(source, tmp_path / "ours", method=method, gguf_type=names, **QUICK)
    floats = gguf_file(quantui.convert(source, tmp_path / "floats", format="gguf").output)
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name in names:
        (file,), peer = result.output.glob(f"*-{name}.gguf"), tmp_path / f"{name}.gguf"
        command = [program("llama-quantize", "QUANTUI_TEST_LLAMA"), floats, peer, name, "1"]
        subprocess.run(command, capture_output=True, check=True)
        assert 0.98 * peer.stat().st_size < file.stat().st_size <= peer.stat().st_size
        assert ("output.weight" in matrices(file)) == (model != "tied")
        assert_decodes_to(rounded[name], file)

        tokens, theirs, ours = logits_of_both(file, tmp_path)
        assert error(theirs, ours) < 0.06
        expected = original(torch.tensor([tokens])).logits[0]
        assert error(theirs, expected) < 0.85 * error(in_llama_cpp(peer, tmp_path)[1], expected)


def test_a_target_in_bytes_is_filled_by_split_files_that_llama_cpp_loads(source_of, rounded, tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "SPLIT_BYTES", 200_000)
    options = QUICK | {"method": "awq", "format": "gguf", "target_size": "450000B"}
    result = quantui.quantize(source_of("mixture"), tmp_path / "ours", **options)
    files = sorted(result.output.glob("*.gguf"))
    assert [file.stem.partition("450kB-")[2] for file in files] == [f"0000{at}-of-00003" for at in (1, 2, 3)]
    assert 0.97 * 450_000 < sum(file.stat().st_size for file in files) == result.size_bytes <= 450_000
    assert_decodes_to(rounded["450kB"], *files)
    assert error(*logits_of_both(first_file(result.output), tmp_path)[1:]) < 0.06


def test_q8_0_is_that_type_everywhere(source_of, tmp_path):
    source, options = source_of("narrow"), QUICK | {"method": "rtn", "gguf_type": "Q8_0"}
    stages = []
    quantui.quantize(source, tmp_path, on_progress=lambda progress: stages.append(progress.stage), **options)
    assert {tensor.tensor_type.name for tensor in matrices(gguf_file(tmp_path)).values()} == {"Q8_0"}
    assert not {"Measuring sensitivity", "Choosing widths"} & {*stages}
    assert not [note for note in quantui.plan(source, **options).notes if "room for 8 bits" in note]
    assert "1GB has room for 8 bits" in " ".join(quantui.plan(source, target_size="1GB", **options).notes)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tied", "mixture"])
def test_a_power_cut_ends_with_the_same_split_files(source_of, tmp_path, monkeypatch, model):
    monkeypatch.setattr(sizes, "SPLIT_BYTES", 200_000)
    source, whole, options, resumed = source_of(model), tmp_path / "whole", QUICK | {"gguf_type": "IQ3_M"}, set()
    with power_cuts(whole, tmp_path) as copies:
        quantui.quantize(source, whole, **options)
    after_each_commit = {file.read_text(): copy for copy in copies[::-1] for file in copy.glob("*/commit.json")}
    for copy in {*after_each_commit.values(), *copies[::16]}:
        if (copy / "quantui.json").exists():
            shutil.rmtree(copy / PARTIAL, ignore_errors=True)
        else:
            resumed.add(quantui.quantize(source, copy, **options).resumed_blocks)
        assert contents(copy) == contents(whole)
    assert resumed == {0, 1, 2}


def test_another_family_is_refused_before_any_download(hub, tiny_model, tmp_path):
    hub.models["owner/tiny"] = tiny_model("gpt_neox")
    for options in ({"gguf_type": "Q4_K_M"}, {"format": "gguf", "target_size": "1MB"}):
        with pytest.raises(QuantUIError, match=r"cannot write the gpt_neox architecture as GGUF\. It writes .*llama"):
            quantui.plan("owner/tiny", **options)
    assert "model.safetensors" not in hub.downloads


def test_without_native_kernels_only_the_plain_types_are_made(hub, source_of, tmp_path, monkeypatch):
    hub.models["owner/tiny"] = source_of("narrow")
    monkeypatch.setattr(library, "native_problem", lambda path: "No C++ compiler was found.")
    for options in ({"gguf_type": "Q8_0,Q4_K_M"}, {"format": "gguf", "target_size": "200kB"}):
        with pytest.raises(QuantUIError, match=r"need the native kernels\. No C\+\+ compiler.*give bits"):
            quantui.quantize("owner/tiny", tmp_path / "mixed", **QUICK | options)
    assert "model.safetensors" not in hub.downloads
    for name, options in (("Q4_0", {"format": "gguf", "bits": 4}), ("Q8_0", {"gguf_type": "Q8_0"})):
        assert name in gguf_file(quantui.quantize("owner/tiny", tmp_path / name, **QUICK | options).output).name
