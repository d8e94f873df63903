"""llama.cpp runs our GGUF files. `llama-server` must be on the PATH, or in the folder that QUANTUI_TEST_LLAMA names."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

import quantui
from quantui.calibration.text import held_out_text
from tests.jobs.waiting import wait_for

SERVER = shutil.which("llama-server", path=os.environ.get("QUANTUI_TEST_LLAMA"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SERVER, reason="llama.cpp's llama-server is not installed")]

TEXT = (
    "It's 12345.6 km, isn't it?\n\n\tdef f(x):\r\n    return x**2  # 你好, Ünïcode 🦙 camelCase a/b\n"
    + held_out_text()[:3000]
)
VOCAB = 768
STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCHED


@contextmanager
def llama_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.loads(response.read().decode(errors="replace"))

    def ready():
        assert server.poll() is None, (folder / "log").read_text(errors="replace")
        with suppress(OSError):
            return ask("tokenize", content="a")

    options = ["--host", "127.0.0.1", "--port", str(port), "-c", "512", "-t", "1", "-np", "1", "--no-warmup"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([SERVER, "-m", next(folder.glob("*.gguf")), *options], stdout=log, stderr=log)
    try:
        wait_for(ready)
        yield ask
    finally:
        server.kill()
        server.wait()


def trained_tokenizer(kind):
    specials = ["<unk>", "<s>", "</s>"]
    if kind == "sentencepiece":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=specials + bytes_, show_progress=False)
        tokenizer.train_from_iterator([held_out_text()], trainer)
        learnt = json.loads(tokenizer.to_str())["model"]
        merges = list(map(tuple, learnt["merges"]))
        tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer = Tokenizer(models.BPE(ignore_merges=kind != "qwen2"))
        # Learnt without splitting, so that its tokens straddle the places where a text should be split.
        tokenizer.pre_tokenizer = in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"special_tokens": specials, "initial_alphabet": in_bytes.alphabet(), "show_progress": False}
        tokenizer.train_from_iterator([TEXT, TEXT[:100] * 20], trainers.BpeTrainer(vocab_size=VOCAB, **options))
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[kind]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    else:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer, PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    ("family", "overrides", "kind", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, "llama3", {}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "sentencepiece", {"asymmetric": True}),
        ("mistral", {"head_dim": 64}, "tekken", {"bits": 8}),
        ("qwen2", {"tie_word_embeddings": True}, "qwen2", {"target_size": "330kB", "samples": 2, "length": 64}),
        ("qwen3", {"head_dim": 64, "rope_parameters": {"rope_type": "yarn"} | STRETCHED}, "qwen2", {}),
    ],
)
def test_each_family_gives_our_tokens_and_probabilities(model_copy, tmp_path, family, overrides, kind, options):
    source, output = model_copy(family, vocab_size=VOCAB, **overrides), tmp_path / "out"
    tokenizer, wrapped = trained_tokenizer(kind)
    wrapped.save_pretrained(source)
    quantui.quantize(source, output, method="rtn", format="gguf", report=False, **options)
    ids = tokenizer.encode(TEXT).ids
    ours = quantui.load(output, backend="torch").logits(ids[:200]).log_softmax(-1)
    with llama_server(output) as ask:
        assert ask("tokenize", content=TEXT, add_special=True)["tokens"] == ids
        errors = []
        for length in (50, 100, 150, 200):
            # The bias keeps it from a token that is half a character, which would have no probabilities.
            bias = [[tokenizer.token_to_id("a"), 100]]
            reply = ask("completion", prompt=ids[:length], n_predict=1, n_probs=20, logit_bias=bias)
            theirs = reply["completion_probabilities"][0]["top_logprobs"]
            errors += [abs(each["logprob"] - float(ours[length - 1, each["id"]])) for each in theirs]
    assert sum(errors) / len(errors) < 0.03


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
