"""llama.cpp runs our GGUF files. `llama-server` must be on the PATH, or in the folder that QUANTUI_TEST_LLAMA names."""

import json

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

import quantui
from quantui.core.errors import QuantUIError
from tests.formats.gguf_cases import (
    CHATML,
    CONVERSATIONS,
    ENDS,
    LLAMA3,
    STRETCHED,
    TEMPLATES,
    TEXT,
    VOCAB,
    as_in_phi3,
    gguf_file,
    program,
    prompt_of,
    save_tokenizer,
    serving,
    update_json,
)
from tests.ports import free_port


def llama_server(folder, *options):
    port = free_port()
    command = [program("llama-server", "QUANTUI_TEST_LLAMA"), "-m", gguf_file(folder), "--host", "127.0.0.1"]
    command += ["--port", str(port), "-c", "1024", "-t", "1", "-np", "1", "--no-warmup", *options]
    return serving(command, port, "health", folder / "log")


def exported(source):
    return quantui.convert(source, source.with_name("out"), format="gguf")


def assert_reads_as_transformers(source, *texts):
    tokenizer = AutoTokenizer.from_pretrained(source)
    with llama_server(exported(source).output) as ask:
        for text in texts:
            assert ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("family", "overrides", "kind", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, "llama3", {}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "sentencepiece", {"asymmetric": True}),
        ("mistral", {"head_dim": 64}, "tekken", {"bits": 8}),
        ("qwen2", {"tie_word_embeddings": True}, "qwen2", {"target_size": "340kB", "samples": 2, "length": 64}),
        ("qwen3", {"head_dim": 64, "rope_parameters": {"rope_type": "yarn"} | STRETCHED}, "qwen2", {}),
    ],
)
def test_each_family_gives_our_tokens_and_probabilities(model_copy, tmp_path, family, overrides, kind, options):
    source, output = model_copy(family, vocab_size=VOCAB, **overrides), tmp_path / "out"
    tokenizer = save_tokenizer(source, kind, around="$A" if kind == "qwen2" else "<s> $A")
    quantui.quantize(source, output, method="rtn", format="gguf", report=False, **options)
    ids = tokenizer.encode(TEXT)
    ours = quantui.load(output, backend="torch").logits(ids[:200]).log_softmax(-1)
    with llama_server(output) as ask:
        assert ask("tokenize", content=TEXT, add_special=True)["tokens"] == ids
        errors = []
        for length in (50, 100, 150, 200):
            # The bias keeps it from a token that is half a character, which would have no probabilities.
            bias = [[tokenizer.convert_tokens_to_ids("a"), 100]]
            reply = ask("completion", prompt=ids[:length], n_predict=1, n_probs=20, logit_bias=bias)
            theirs = reply["completion_probabilities"][0]["top_logprobs"]
            errors += [abs(each["logprob"] - float(ours[length - 1, each["id"]])) for each in theirs]
    assert sum(errors) / len(errors) < 0.03


def test_a_tokenizer_with_no_merges_loads(model_copy):
    assert_reads_as_transformers(model_copy(), TEXT)


@pytest.mark.parametrize(("family", "kind"), [("qwen2", "llama3"), ("llama", "sentencepiece")])
def test_the_tokenizers_class_wins_over_its_file(model_copy, family, kind):
    source = model_copy(family, vocab_size=VOCAB)
    save_tokenizer(source, kind, [AddedToken("<think>"), AddedToken("two words", normalized=True)], "<s> $A </s>")
    own = {"qwen2": "Qwen2Tokenizer", "llama": "LlamaTokenizer"}[family]
    update_json(source / "tokenizer_config.json", tokenizer_class=own, add_prefix_space=False, mask_token="<late>")
    assert_reads_as_transformers(source, TEXT, "a <think> two words<late> b</s>c")


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_word_that_the_merges_do_not_reach(model_copy, ignore_merges):
    source = model_copy(vocab_size=VOCAB)
    size = len(save_tokenizer(source, "llama3"))
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    model |= {"vocab": model["vocab"] | {"zebra": size}, "ignore_merges": ignore_merges}
    update_json(source / "tokenizer.json", model=model)
    assert_reads_as_transformers(source, "zebra", TEXT)


def test_tokens_take_the_spaces_after_them_as_in_phi3(model_copy):
    source = model_copy(vocab_size=VOCAB)
    save_tokenizer(source, added=as_in_phi3())
    assert_reads_as_transformers(source, "a <|im_start|> \n b<|endoftext|> c</s> d <s> e")


def test_a_name_with_phi3_in_it_changes_no_token(hub, model_copy, tmp_path):
    hub.models["owner/Phi3-mini-phi-3"] = source = model_copy(vocab_size=VOCAB)
    tokenizer = save_tokenizer(source, added=CHATML)
    with llama_server(quantui.convert("owner/Phi3-mini-phi-3", tmp_path / "out", format="gguf").output) as ask:
        assert ask("tokenize", content="<|im_end|> a")["tokens"] == tokenizer.encode("<|im_end|> a")


@pytest.mark.parametrize("setting", ["lstrip", "rstrip", "single_word"])
def test_other_rules_for_spaces_are_refused_until_the_remedy_is_followed(model_copy, setting):
    source = model_copy(vocab_size=VOCAB)
    save_tokenizer(source, added=[AddedToken("<sep>", special=True, **{setting: True})])
    with pytest.raises(QuantUIError, match=f"sets {setting} on the token '<sep>'.*make each of those settings false"):
        quantui.plan(source, format="gguf")
    for file in source.glob("token*.json"):
        file.write_text(file.read_text().replace(f'"{setting}": true', f'"{setting}": false'))
    assert_reads_as_transformers(source, "a <sep> b<sep>c")


def test_every_end_token_ends_a_reply_and_the_defaults_arrive(model_copy):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    source = model_copy(vocab_size=VOCAB, max_position_embeddings=128, rope_parameters=yarn)
    tokenizer = save_tokenizer(source, added=[*CHATML, "<|eot_id|>", *ENDS], eos_token="<|im_end|>")
    ends = tokenizer.convert_tokens_to_ids(["<|eot_id|>", *ENDS])
    sampling = {"temperature": 0.3, "top_k": 7, "top_p": 0.6, "min_p": 0.02}
    update_json(source / "config.json", eos_token_id=ends[0])
    update_json(
        source / "generation_config.json", eos_token_id=ends, do_sample=True, repetition_penalty=1.2, **sampling
    )
    with llama_server(exported(source).output) as ask:
        for token in (tokenizer.eos_token_id, *ends, tokenizer.convert_tokens_to_ids("<|im_start|>")):
            reply = ask("completion", prompt="a", n_predict=3, logit_bias=[[token, 100]])
            assert (reply["stop_type"] == "eos") == (token in (tokenizer.eos_token_id, *ends))
        used, expected = reply["generation_settings"], sampling | {"repeat_penalty": 1.2}
        assert {name: used[name] for name in expected} == pytest.approx(expected)
        assert ask("props")["default_generation_settings"]["n_ctx"] == 512


@pytest.mark.parametrize("name", ["parts", "other tokens"])
def test_a_chat_gives_the_prompt_that_transformers_does(model_copy, name):
    source = model_copy(vocab_size=VOCAB)
    tokenizer = save_tokenizer(source, added=[*CHATML, "<pad>"], template=TEMPLATES[name], pad_token="<pad>")
    result = exported(source)
    assert result.warnings == []
    with llama_server(result.output) as ask:
        for messages in CONVERSATIONS:
            expected = prompt_of(tokenizer, messages)
            assert ask("apply-template", messages=messages)["prompt"] == expected


def test_what_llama_cpp_adds_to_a_chat_is_named_and_its_remedy_works(model_copy):
    source = model_copy(vocab_size=VOCAB)
    tokenizer = save_tokenizer(source, "sentencepiece", CHATML, "<s> $A </s>", TEMPLATES["plain"])
    result, prompt = exported(source), prompt_of(tokenizer, CONVERSATIONS[-1])
    assert len(result.warnings) == 3
    options = [word for warning in result.warnings for word in warning.split("`")[1].split()]
    with llama_server(result.output, *options) as ask:
        found = ask("tokenize", content=prompt, add_special=True)["tokens"]
    assert found == tokenizer.encode(prompt, add_special_tokens=False)


@pytest.mark.slow
def test_smollm_gives_the_same_tokens_and_opening(smollm, tmp_path):
    quantui.quantize(smollm, tmp_path, method="rtn", format="gguf", report=False)
    tokenizer, messages = (
        AutoTokenizer.from_pretrained(smollm),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ours = quantui.load(tmp_path).chat(messages, max_tokens=8, temperature=0, repetition_penalty=1.0)
    with llama_server(tmp_path) as ask:
        assert ask("apply-template", messages=messages)["prompt"] == prompt
        for text in (prompt, TEXT):
            assert ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids
        theirs = ask("completion", prompt=prompt, n_predict=8, temperature=0, return_tokens=True)
    assert theirs["tokens"][:7] == list(ours.tokens)[:7]
    assert "Paris" in theirs["content"]
