"""Ollama runs our Modelfiles. `ollama` must be on the PATH, or in the folder that QUANTUI_TEST_OLLAMA names."""

import json
import os
import subprocess

import pytest
import torch
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

import quantui
from quantui.sources.gguf_splitting import SPLITTINGS
from tests.formats.gguf_cases import (
    CHATML,
    CONVERSATIONS,
    ENDS,
    STRETCHED,
    TEMPLATES,
    TEXT,
    VOCAB,
    program,
    prompt_of,
    save_tokenizer,
    serving,
    update_json,
)
from tests.formats.gguf_family_cases import CASES
from tests.ports import free_port


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Gives a function that creates a model from a result, and returns one that asks of that model."""
    command, home, port = program("ollama", "QUANTUI_TEST_OLLAMA"), tmp_path_factory.mktemp("ollama"), free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_MAX_LOADED_MODELS": "1"}
    with serving([command, "serve"], port, "api/version", home / "log", env) as ask:

        def create(folder):
            subprocess.run([command, "create", "tiny", "-f", folder / "Modelfile"], env=env, check=True)
            return lambda route, options={}, **body: ask(
                f"api/{route}", model="tiny", stream=False, options={"num_thread": 1} | options, **body
            )

        yield create


def rendered(ask, messages):
    return ask("chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_gives_the_prompt_that_transformers_does(ollama, model_copy, tmp_path, name):
    source = model_copy(vocab_size=VOCAB)
    tokenizer = save_tokenizer(source, added=CHATML, template=TEMPLATES[name])
    result = quantui.convert(source, tmp_path / "out", format="gguf")
    assert result.warnings == []
    assert "Ollama" in (result.output / "README.md").read_text()
    ask = ollama(result.output)
    for messages in CONVERSATIONS:
        assert rendered(ask, messages) == prompt_of(tokenizer, messages)
    if name == "plain":
        begun = CONVERSATIONS[2][:2]
        assert rendered(ask, begun) == tokenizer.apply_chat_template(begun, continue_final_message=True, tokenize=False)


def test_the_stops_and_the_sampling_defaults_arrive(ollama, model_copy, tmp_path):
    source, stops = model_copy(vocab_size=VOCAB), ['say "stop"', '"\nPARAMETER seed 1\n"', " Q: "]
    ends = save_tokenizer(source, added=ENDS).convert_tokens_to_ids(ENDS)
    sampling = {"temperature": 0.3, "top_k": 7, "top_p": 0.6, "min_p": 0.02}
    others = {"do_sample": True, "repetition_penalty": 1.2, "max_new_tokens": 5, "stop_strings": stops}
    update_json(source / "generation_config.json", eos_token_id=ends, **sampling, **others)
    shown = ollama(quantui.convert(source, tmp_path / "out", format="gguf").output)("show")["parameters"]
    expected = [("stop", json.dumps(stop)) for stop in ("</s>", *ENDS, *stops)]
    expected += [(name, str(value)) for name, value in (sampling | {"repeat_penalty": 1.2, "num_predict": 5}).items()]
    assert sorted(tuple(line.split(maxsplit=1)) for line in shown.splitlines()) == sorted(expected)


def test_its_own_engine_ends_a_reply_at_any_end_token(ollama, model_copy, tmp_path):
    """An ordinary token, which no stop in the Modelfile names."""
    source = model_copy("qwen3", vocab_size=VOCAB)
    prompt = save_tokenizer(source).encode("It is")
    likeliest = quantui.load(source, backend="torch").logits(prompt)[-1].topk(4).indices.tolist()
    update_json(source / "generation_config.json", eos_token_id=likeliest[::-1], do_sample=False)
    ask = ollama(quantui.convert(source, tmp_path / "out", format="gguf").output)
    reply = ask("generate", {"num_predict": 5, "repeat_penalty": 1}, prompt="It is", raw=True)
    assert (reply["response"], reply["done_reason"]) == ("", "stop")


@pytest.mark.parametrize(
    ("family", "rope", "claimed"),
    [("qwen2", "yarn", True), ("qwen3", "linear", True), ("qwen3", "yarn", False)],
)
def test_the_card_names_ollama_only_if_it_gives_our_probabilities(ollama, model_copy, tmp_path, family, rope, claimed):
    source = model_copy(family, vocab_size=VOCAB, rope_parameters={"rope_type": rope} | STRETCHED)
    assert_named_only_if_right(ollama, source, save_tokenizer(source), tmp_path, claimed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "splitting", "claimed"),
    [
        ("qwen3_5", "qwen35", True),
        ("qwen3_5", "llama3", False),
        ("qwen3_5-yarn", "qwen35", False),
        ("lfm2_moe", "llama3", True),
        ("lfm2", "qwen2", False),
        ("gpt_oss", "gpt-4o", True),
        ("deepseek_v3", "qwen2", True),
        ("glm4_moe", "llama3", True),
    ],
)
def test_so_it_does_for_the_newer_families(ollama, model_copy, tmp_path, monkeypatch, name, splitting, claimed):
    monkeypatch.setitem(GGUF_PRE_TOKENIZER_SPLITS, "gpt-4o", SPLITTINGS["gpt-4o"].steps[0])
    unwindowed = {"sliding_window": 512} if name == "gpt_oss" else {}  # Ollama's window is a token wider.
    source = model_copy(
        CASES[name].model_type, vocab_size=VOCAB, dtype=torch.float32, **CASES[name].settings | unwindowed
    )
    assert_named_only_if_right(ollama, source, save_tokenizer(source, splitting), tmp_path, claimed)


def assert_named_only_if_right(ollama, source, tokenizer, tmp_path, claimed):
    output = quantui.convert(source, tmp_path / "out", format="gguf").output
    ask, ids, errors = ollama(output), tokenizer.encode(TEXT)[:200], []
    ours = quantui.load(source, backend="torch").logits(ids).log_softmax(-1).topk(10)
    for end in range(200, 100, -7):
        options, prompt = {"num_predict": 1, "temperature": 0, "repeat_penalty": 1}, tokenizer.decode(ids[:end])
        reply = ask("generate", options, prompt=prompt, raw=True, logprobs=True, top_logprobs=10)
        # It takes only text, and gives no probabilities with a token that is half a character.
        if tokenizer.encode(prompt) == ids[:end] and "logprobs" in reply:
            pairs = zip(ours.values[end - 1].tolist(), reply["logprobs"][0]["top_logprobs"], strict=True)
            errors += [abs(own - each["logprob"]) for own, each in pairs]
    assert (sum(errors) / len(errors) < 0.01) == claimed == ("Ollama" in (output / "README.md").read_text())
