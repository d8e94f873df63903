"""The tokenizer, template and end tokens that are read from a GGUF file that stands alone."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from gguf import GGUFValueType as Value
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer

import quantui
from quantui.core.errors import QuantUIError
from quantui.engine.processor import Processor
from quantui.engine.reply import Sampling
from quantui.engine.request import chat_request
from quantui.formats.reader import Checkpoint
from quantui.sources.gguf_header import read_gguf_header
from quantui.sources.gguf_splitting import SPLITTINGS
from quantui.sources.gguf_tokenizer import GgufTokenizer
from quantui.sources.source import fetch_side_files, inspect_source
from tests.formats.gguf_by_hand import contents, number, text, write
from tests.formats.gguf_cases import CHATML, TEXT, VOCAB, gguf_file, program, save_tokenizer
from tests.kernels.paths import unavailable
from tests.tiny_models import CHAT_TEMPLATE, save_tiny_model

AWKWARD = f" {TEXT[:900]}<|im_start|>   12 <think>a\n\n <|im_end|>\n</s> I'LL ก็ได้ नमस्ते e\u0301 ==> 1234567 \t \n"
PUBLISHED = "command-r deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 starcoder"
BETWEEN = "\n__ggml_vocab_test__\n"
ONE_OF_EACH = list({splitting: name for name, splitting in reversed(SPLITTINGS.items())}.values())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """By kind of tokenizer, the keys and tensors of a tiny model."""
    source, found = save_tiny_model(tmp_path_factory.mktemp("source"), "llama", vocab_size=VOCAB), {}
    for kind in ("llama3", "sentencepiece"):
        save_tokenizer(source, kind, [*CHATML, AddedToken("<think>", normalized=False)], template=CHAT_TEMPLATE)
        found[kind] = contents(gguf_file(quantui.convert(source, tmp_path_factory.mktemp(kind), format="gguf").output))
    return found


@pytest.fixture
def file_with(exported, tmp_path):
    def make(kind="llama3", others=None, **own):
        keys, tensors = exported[kind]
        changed = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | (others or {})
        return write(tmp_path / "m.gguf", keys | changed, tensors)

    return make


def llama_cpp_tokens(file, prompt):
    command = [program("llama-tokenize", "QUANTUI_TEST_LLAMA"), "-m", file, "--stdin", "--ids", "--no-escape"]
    return json.loads(subprocess.run(command, input=prompt.encode(), capture_output=True, check=True).stdout)


def processor_of(file):
    return Processor(Checkpoint.open(file), "torch", 512)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_each_splitting_gives_llama_cpps_tokens(file_with, name):
    source = inspect_source(file := file_with(pre=text(name), add_bos_token=None))
    fetch_side_files(source)
    # Kimi's own pattern, which we follow, starts a word at a capital. llama.cpp's code for it does not.
    prompt = AWKWARD.replace("camelCase", "camel Case") if name == "kimi-k2" else AWKWARD
    tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    assert tokenizer.encode(prompt).ids == llama_cpp_tokens(file, prompt)
    assert bool(source.notes) == (name == "default")


@pytest.mark.parametrize(("name", "prefix"), [("a", None), ("a", (False, Value.BOOL)), ("Phi-3", None)])
def test_sentencepiece_gives_llama_cpps_tokens(file_with, name, prefix):
    others = {"general.name": text(name)}
    if name == "Phi-3":
        tokens = contents(file_with("sentencepiece"))[0]["tokenizer.ggml.tokens"]
        others["tokenizer.ggml.tokens"] = [each.replace("<think>", "<|endoftext|>") for each in tokens[0]], *tokens[1:]
    file = file_with("sentencepiece", others, add_space_prefix=prefix, add_bos_token=None)
    tokenizer = Checkpoint.open(file).tokenizer()
    assert tokenizer.encode(AWKWARD) == llama_cpp_tokens(file, AWKWARD)
    assert tokenizer.decode(tokenizer.encode(TEXT), skip_special_tokens=True) == TEXT


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED.split())
def test_published_vocabularies_give_the_tokens_that_llama_cpp_is_tested_with(name):
    source = os.environ.get("QUANTUI_TEST_CONVERTER") or unavailable("QUANTUI_TEST_CONVERTER names no folder")
    file = Path(source, "models", f"ggml-vocab-{name}.gguf")
    files = GgufTokenizer(read_gguf_header(file, vocabulary=True).keys, 1 << 20, name).files()
    tokenizer = Tokenizer.from_str(json.dumps(files["tokenizer.json"]))
    prompts = Path(f"{file}.inp").read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts] == expected
    assert [tokenizer.decode(tokens) for tokens in expected] == prompts


def test_a_chat_has_the_files_template_start_token_ends_and_defaults(file_with):
    defaults = {"general.sampling.temp": number(0.3), "general.sampling.top_k": number(7)}
    processor = processor_of(
        file := file_with(others=defaults, add_bos_token=(True, Value.BOOL), eom_token_id=number(9))
    )
    accepted, [(tokens, *_)] = processor.process(chat_request("Hi", Sampling(), None))
    assert tokens == llama_cpp_tokens(file, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert (accepted.sampling.temperature, accepted.sampling.top_k) == (0.3, 7)
    end = processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert processor.end_tokens == {2, 9, end}
    assert processor.process(chat_request("Say <|im_end|>", Sampling(), None))[1][0].tokens.count(end) == 1


def test_the_end_of_a_thought_and_an_html_tag_do_not_end_a_reply(exported, file_with):
    (tokens, *as_text), (kinds, *as_numbers) = (
        exported["llama3"][0][f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")
    )
    tokens = [{"<|im_end|>": "<|end|>", "<think>": "<|call|>"}.get(each, each) for each in tokens]
    kinds = [TokenType.NORMAL if token == "</s>" else kind for token, kind in zip(tokens, kinds, strict=True)]
    file = file_with(tokens=(tokens, *as_text), token_type=(kinds, *as_numbers), eos_token_id=number(0))
    assert processor_of(file).end_tokens == {0, tokens.index("<|call|>")}


def test_a_template_runs_in_the_sandbox_and_names_no_file(file_with, tmp_path):
    templates = {"tokenizer.chat_template": text("{{ cycler.__init__.__globals__.os.getcwd() }}")}
    templates |= {"tokenizer.chat_template.tool_use": text("a"), "tokenizer.chat_template./../../b": text("b")}
    processor = processor_of(file_with(others=templates))
    assert processor.tokenizer.chat_template.keys() == {"default", "tool_use"}
    with pytest.raises(QuantUIError, match=r"refused the messages.*unsafe"):
        processor.process(chat_request("Hi", Sampling(), None))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": text("next-year")}, "cannot follow .'gpt2', split as 'next-year'"),
        ({"model": text("rwkv")}, "cannot follow .'rwkv'"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"tokens": (["a", "a"], Value.ARRAY, Value.STRING), "token_type": None}, "2 tokens repeat"),
        ({"tokens": ([1], Value.ARRAY, Value.INT32)}, "tokenizer.ggml.tokens is malformed"),
        ({"eos_token_id": text("2")}, "eos_token_id is missing or malformed"),
        ({"others": {"general.sampling.top_p": number(7.0)}}, "default for top_p"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused_before_the_download(file_with, hub, keys, message):
    hub.models["a/b"] = file_with(**keys).parent
    with pytest.raises(QuantUIError, match=message):
        quantui.load("a/b:m")
    assert hub.downloads == []
