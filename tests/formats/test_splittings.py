"""llama.cpp cuts text as DeepSeek's and Kimi's tokenizers do. The patterns are those of their published files."""

import base64
import json

import pytest
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import quantui
from tests.formats.gguf_cases import TEXT, VOCAB, save_tokenizer, update_json
from tests.formats.test_llama_cpp import assert_reads_as_transformers, llama_server

DEEPSEEK = [
    "\\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
KIMI = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
AROUND_TIKTOKEN = f"""
import base64, tiktoken
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "tiktoken.model"}}

    def __init__(self, vocab_file, **settings):
        with open(vocab_file) as file:
            ranks = {{base64.b64decode(line.split()[0]): rank for rank, line in enumerate(file)}}
        added = {{"[BOS]": len(ranks), "[EOS]": len(ranks) + 1}}
        self.model = tiktoken.Encoding("own", pat_str={KIMI!r}, mergeable_ranks=ranks, special_tokens=added)
        self.ids = {{token.decode("latin-1"): rank for token, rank in ranks.items()}} | added
        super().__init__(**settings)

    vocab_size = property(lambda self: len(self.ids))

    def get_vocab(self):
        return self.ids

    def _tokenize(self, text):
        return list(map(self._convert_id_to_token, self.model.encode(text, allowed_special="all")))

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, number):
        return self.model.decode_single_token_bytes(number).decode("latin-1")
"""


def test_deepseek(model_copy):
    source = model_copy(vocab_size=VOCAB)
    save_tokenizer(source)
    steps = json.loads((source / "tokenizer.json").read_text())["pre_tokenizer"]
    split, in_bytes = steps["pretokenizers"]
    steps["pretokenizers"] = [*(split | {"pattern": {"Regex": each}} for each in DEEPSEEK), in_bytes]
    update_json(source / "tokenizer.json", pre_tokenizer=steps, normalizer={"type": "Sequence", "normalizers": []})
    assert_reads_as_transformers(source, TEXT)


@pytest.mark.slow
def test_kimis_own_code(model_copy, tmp_path):
    source = model_copy(vocab_size=VOCAB)
    learnt = AutoTokenizer.from_pretrained(source).train_new_from_iterator([TEXT.replace("C", " C")] * 2, 600)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    words = sorted(learnt.vocab.keys() - learnt.added_tokens_encoder.keys(), key=learnt.vocab.get)
    lines = (f"{base64.b64encode(bytes(map(byte_of.get, word))).decode()} {rank}\n" for rank, word in enumerate(words))
    (source / "tiktoken.model").write_text("".join(lines))
    (source / "tokenizer.json").unlink()
    (source / "own.py").write_text(AROUND_TIKTOKEN)
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": "[BOS]", "eos_token": "[EOS]"}))
    expected = AutoTokenizer.from_pretrained(source, trust_remote_code=True).encode(f"[BOS]{TEXT}")
    with llama_server(quantui.convert(source, tmp_path / "out", format="gguf", trust_remote_code=True).output) as ask:
        assert ask("tokenize", content=f"[BOS]{TEXT}", add_special=True)["tokens"] == expected
