"""Our GGUF files beside those of llama.cpp's converter, whose sources are in the folder QUANTUI_TEST_CONVERTER."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken
from transformers import AutoTokenizer

import quantui
from quantui.formats.gguf.mixes import usual_bytes
from quantui.models.export import describe_model
from quantui.models.registry import model_spec
from quantui.sources.source import inspect_source
from tests.formats.gguf_cases import (
    CHATML,
    ENDS,
    LLAMA3,
    STRETCHED,
    TEMPLATES,
    VOCAB,
    gguf_file,
    program,
    save_tokenizer,
    update_json,
)
from tests.kernels.paths import unavailable

CARD = """---
license: other
license_name: tiny-licence
license_link: https://example.org/licence
base_model: [some-lab/Tiny-1M-v0.1, other-lab/small-base]
datasets: [some-lab/chat-rows]
language: [en, de]
tags: [chat, made up]
pipeline_tag: text-generation
---
"""
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.1}
NAMED = {"default": TEMPLATES["plain"], "tool_use": TEMPLATES["thinking"], "r-a-g": TEMPLATES["parts"]}
ADDED = [*CHATML, *map(AddedToken, ("<think>", "<|fim_pad|>", "a▁b")), AddedToken("<raw>", normalized=False)]


def in_config(template):
    return lambda folder: update_json(folder / "tokenizer_config.json", chat_template=template)


def in_old_spelling(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 1}}
    (folder / "config.json").write_text(json.dumps(config))


def with_card_and_sampling(folder):
    (folder / "README.md").write_text(CARD)
    update_json(
        folder / "generation_config.json", **SAMPLING, mirostat=2, xtc_threshold=0.2, eos_token_id=[2, 768, 769]
    )


def as_older_versions_saved(folder):
    """With no tokenizer.json."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.model.save(str(folder))
    added = {number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    update_json(folder / "tokenizer_config.json", added_tokens_decoder=added, tokenizer_class="Qwen2Tokenizer")
    update_json(folder / "tokenizer_config.json", add_bos_token=True)
    update_json(folder / "config.json", bos_token_id=1, unk_token_id=0, pad_token_id=0)
    (folder / "tokenizer.json").unlink()


YARN = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1} | STRETCHED
# The family, its settings, the tokenizer's, and a change to the folder.
CASES = {
    "Llama-3": ("llama", {"rope_parameters": LLAMA3}, {"kind": "llama3", "around": "<s> $A", "template": NAMED}, None),
    "Qwen2-1M-Instruct-v0.1": ("qwen2", {"tie_word_embeddings": True}, {"added": ENDS}, with_card_and_sampling),
    "Qwen3": ("qwen3", {"rope_parameters": YARN}, {"added": ADDED}, in_config(TEMPLATES["thinking"])),
    "Tekken": ("mistral", {"head_dim": 64}, {"kind": "tekken", "around": "<s> $A </s>"}, in_old_spelling),
    "Roles": (
        "llama",
        {"attention_bias": True, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        {"added": ["<sep>", "<m>"], "sep_token": "<sep>", "mask_token": "<m>"},
        in_config([{"name": name, "template": text} for name, text in NAMED.items()]),
    ),
    "Old": ("qwen2", {}, {"added": CHATML, "template": TEMPLATES["plain"]}, as_older_versions_saved),
    "SentencePiece": (
        "llama",
        {"vocab_size": 771},  # The converter does not pad these.
        {
            "kind": "sentencepiece",
            "added": [*CHATML, AddedToken("<think>")],
            "around": "<s> $A",
            "extra_special_tokens": CHATML,
        },
        None,
    ),
}


def convert(folders):
    sources = os.environ.get("QUANTUI_TEST_CONVERTER") or unavailable("QUANTUI_TEST_CONVERTER is not set")
    command = [sys.executable, Path(__file__).with_name("with_converter.py"), sources, *folders]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def sources(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for name, (family, settings, tokenizer, change) in CASES.items():
        folder = shutil.copytree(tiny_model(family, **{"vocab_size": VOCAB} | settings), root / name)
        save_tokenizer(folder, **tokenizer)
        if change:
            change(folder)
    convert(root / name for name in CASES)
    return root


def assert_holds_all_of(theirs, ours):
    theirs, ours = gguf.GGUFReader(theirs), gguf.GGUFReader(ours)
    expected = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    if expected["tokenizer.ggml.pre"] == "unpublished":
        del expected["tokenizer.ggml.pre"]
    if set(expected.get("tokenizer.ggml.scores", ())) == {-1000}:  # Its placeholder, which merges in the wrong order.
        del expected["tokenizer.ggml.scores"]
    if names := expected.get("tokenizer.chat_templates"):
        names.sort()
    assert {key: field.contents() for key, field in ours.fields.items() if key in expected} == expected
    assert {key: ours.fields[key].types for key in expected} == {key: theirs.fields[key].types for key in expected}
    tensors = {tensor.name: tensor for tensor in ours.tensors}
    assert tensors.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:
        assert tensors[tensor.name].tensor_type == tensor.tensor_type
        np.testing.assert_allclose(tensors[tensor.name].data, tensor.data, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_we_write_every_key_and_tensor_that_it_does(sources, hub, tmp_path, name):
    hub.models[f"owner/{name}"] = sources / name
    output = quantui.convert(f"owner/{name}", tmp_path / "out", format="gguf").output
    assert_holds_all_of(sources / f"{name}.gguf", gguf_file(output))

    # Here, since the tokenizer has just been described.
    source, theirs = inspect_source(f"owner/{name}"), tmp_path / "theirs.gguf"
    command = [program("llama-quantize", "QUANTUI_TEST_LLAMA"), sources / f"{name}.gguf", theirs, "Q4_K_M", "1"]
    subprocess.run(command, capture_output=True, check=True)
    assert 0 <= theirs.stat().st_size - usual_bytes("Q4_K_M", describe_model(source, model_spec(source))) < 3000


@pytest.mark.slow
def test_smollm_too(smollm, tmp_path):
    folder = tmp_path / smollm.partition("/")[2]
    wanted = ["*.json", "*.txt", "README.md", "model.safetensors"]
    folder.symlink_to(snapshot_download(smollm, allow_patterns=wanted, ignore_patterns="*/*"))
    convert([folder])
    output = quantui.convert(smollm, tmp_path / "out", format="gguf").output
    assert_holds_all_of(Path(f"{folder}.gguf"), gguf_file(output))
