"""Gemma as GGUF, beside llama.cpp's converter, Ollama and transformers. test_gguf_families.py has llama.cpp itself."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import quantui
from quantui.core.errors import QuantUIError
from tests.formats.gguf_cases import TEXT, VOCAB, gguf_file, metadata, save_tokenizer
from tests.formats.gguf_family_cases import CASES, GEMMA, GEMMA_3_ROPE
from tests.formats.test_gguf_converter import convert
from tests.formats.test_gguf_families import PROMPT, error
from tests.formats.test_ollama import ollama  # noqa: F401

USUAL = GEMMA | {"head_dim": 256, "sliding_window": 512}  # Ollama's window is one token longer, which 24 would show.
FULL_FIRST = ["full_attention", "sliding_attention"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings", "reason"),
    [
        ("gemma3", {"num_hidden_layers": 2}, "all have a window"),
        ("gemma3", {"layer_types": FULL_FIRST * 3}, "not every sixth"),
        ("gemma3", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar is not 32"),
        ("gemma4-edge", {"layer_types": [*FULL_FIRST, *reversed(FULL_FIRST)]}, "shared otherwise"),
    ],
)
def test_the_plan_refuses_what_llama_cpp_would_run_wrongly(tiny_model, case, settings, reason):
    source = tiny_model(CASES[case].model_type, **{"vocab_size": VOCAB} | CASES[case].settings | settings)
    with pytest.raises(QuantUIError, match=reason):
        quantui.plan(source, format="gguf")


@pytest.mark.slow
def test_we_write_what_the_converter_does_and_read_its_files(tiny_model, tmp_path):
    sources = [tmp_path / name for name in ("gemma3", "gemma4-edge", "gemma4-moe")]
    for source in sources:
        case, kind = CASES[source.name], "llama3" if source.name == "gemma3" else "gemma"
        # It pads no Gemma's vocabulary, and takes Gemma 3's from tokenizer.json only if that is byte-level.
        sizes = {key: 768 for key in ("vocab_size", *case.settings) if key.startswith("vocab_size")}
        shutil.copytree(tiny_model(case.model_type, **case.settings | sizes), source)
        save_tokenizer(source, kind, around="<s> $A")
    convert(sources)
    for source in sources:
        theirs, ours = f"{source}.gguf", gguf_file(quantui.convert(source, f"{source}-out", format="gguf").output)
        expected, keys = {key: value for key, value in metadata(theirs).items() if key[:5] == "gemma"}, metadata(ours)
        assert {key: keys.get(key) for key in expected} == expected
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(ours).tensors}
        for tensor in gguf.GGUFReader(theirs).tensors:
            np.testing.assert_array_equal(tensors.pop(tensor.name).data, tensor.data, tensor.name, strict=True)
        assert not tensors
        if source.name != "gemma3":  # Whose splitting the converter has no name for.
            ids = list(range(300, 400))
            with torch.no_grad():
                logits = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(torch.tensor([ids])).logits
            assert error(quantui.load(theirs, backend="torch").logits(ids), logits[0]) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "kind", "runtimes"),
    [
        ("gemma3_text", USUAL, "gemma", {"transformers", "Ollama"}),
        ("gemma3_text", USUAL | {"final_logit_softcapping": 1.5}, "gemma", {"Ollama"}),
        ("gemma3_text", USUAL | {"head_dim": 32, "query_pre_attn_scalar": 32}, "gemma", {"Ollama"}),
        ("gemma3_text", USUAL | {"rope_parameters": GEMMA_3_ROPE}, "gemma", set()),
        ("gemma3_text", USUAL | {"layer_types": ["full_attention"] * 6}, "gemma", set()),
        ("gemma4_text", CASES["gemma4-edge"].settings | {"sliding_window": 512}, "gemma", {"Ollama"}),
        ("gemma4_text", CASES["gemma4-moe"].settings | {"sliding_window": 512}, "llama3", set()),
    ],
)
@torch.no_grad()
def test_the_card_names_the_runtimes_that_agree(ollama, model_copy, tmp_path, family, settings, kind, runtimes):  # noqa: F811
    source = model_copy(family, vocab_size=VOCAB, dtype=torch.float32, **settings)
    tokenizer = save_tokenizer(source, kind, around="<s> $A")
    output, ids = quantui.convert(source, tmp_path / "out", format="gguf").output, tokenizer.encode(PROMPT)
    card = (output / "README.md").read_text()
    assert {name for name in ("transformers", "Ollama") if name in card} == runtimes

    if family == "gemma3_text":  # transformers cannot load these Gemma 4 files at all.
        expected = AutoModelForCausalLM.from_pretrained(source)(torch.tensor([ids])).logits[0]
        read = AutoModelForCausalLM.from_pretrained(output, gguf_file=gguf_file(output).name, dtype=torch.float32)
        assert (error(read(torch.tensor([ids])).logits[0], expected) < 0.001) == ("transformers" in runtimes)

    ask, ours, errors = ollama(output), quantui.load(source, backend="torch"), []
    for end in range(420, 500, 10):
        prompt, options = TEXT[200:end], {"num_predict": 1, "temperature": 0, "repeat_penalty": 1}
        reply = ask("generate", options, prompt=prompt, raw=True, logprobs=True, top_logprobs=10)
        if "logprobs" in reply:  # A token that is half a character has none.
            likeliest = ours.logits(tokenizer.encode(prompt))[-1].log_softmax(-1).topk(10).values.tolist()
            pairs = zip(likeliest, reply["logprobs"][0]["top_logprobs"], strict=True)
            errors += [abs(own - each["logprob"]) for own, each in pairs]
    assert (sum(errors) / len(errors) < 0.01) == ("Ollama" in runtimes)
