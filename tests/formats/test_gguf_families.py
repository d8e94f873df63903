"""Each family's GGUF file is the same model in llama.cpp, in transformers, and when we read it alone."""

import shutil
import subprocess

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from tests.formats.gguf_cases import TEXT, VOCAB, program, save_tokenizer
from tests.formats.gguf_family_cases import CASES

PROMPT = TEXT[:500].rstrip()


def in_llama_cpp(file, scratch):
    """The prompt's tokens, and the logits after each."""
    results = scratch / "results.bin"
    command = [program("llama-results", "QUANTUI_TEST_LLAMA"), "-m", file, "-p", PROMPT, "--no-escape", "-o", results]
    done = subprocess.run([*command, "-c", "512", "-t", "1"], capture_output=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].tolist(), found["logits"].view(len(found["tokens"]), -1)


def error(found, expected):
    """Of all but a tenth of the tokens, since rounding now and then chooses another expert."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.9))


def first_file(folder):
    return min(folder.glob("*.gguf"))


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=name, marks=[pytest.mark.slow] * case.slow) for name, case in CASES.items()]
)
def test_llama_cpp_gives_our_tokens_and_logits(model_copy, tmp_path, case):
    source = model_copy(case.model_type, **{"vocab_size": VOCAB, "dtype": torch.float32} | case.settings)
    ids = save_tokenizer(source, case.tokenizer, around="$A" if case.tokenizer == "qwen2" else "<s> $A").encode(PROMPT)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(source)(torch.tensor([ids])).logits[0]

    floats = first_file(quantui.convert(source, tmp_path / "floats", format="gguf").output)
    tokens, theirs = in_llama_cpp(floats, tmp_path)
    assert tokens == ids
    assert error(theirs, expected) < 0.01
    alone = quantui.load(shutil.copy(floats, tmp_path), backend="torch")
    assert error(alone.logits(ids), expected) < 0.002

    options = {"method": "rtn", "format": "gguf", "samples": 2, "length": 64} | case.options
    result = quantui.quantize(source, tmp_path / "rounded", report=False, **options)
    assert result.size_bytes <= quantui.plan(source, **options).output_bytes
    assert not [warning for warning in result.warnings if "left out" in warning]
    ours = quantui.load(result.output, backend="torch").logits(ids)
    assert error(in_llama_cpp(first_file(result.output), tmp_path)[1], ours) < 0.06
    assert error(ours, expected) < 0.7
