"""The real engine on a decoder that wants to write a given text, for families with no trained model small enough."""

import re

import numpy as np
from transformers import LlamaTokenizer

from quantui.engine.model import Model
from quantui.engine.processor import Processor
from quantui.formats.reader import Checkpoint
from tests.tiny_models import byte_tokenizer

VOCAB = 400
_TAGS = re.compile(
    r"""<\|[^<>\s{}']+\|?>|<[a-z_]+\|>|<｜[^<>\s｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\[e~\["""
    r"|</?(?:\w+:)?(?:think|tool_call|arg_key|arg_value|eos)>"
)


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: it falls back on bytes, and drops a text's first space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "[", "▁[", "<b>"]
    return LlamaTokenizer(vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=[("▁", "[")])


class ScriptedDecoder:
    """Prefers the script's next token, and then the end. Its other logits are random."""

    most_drafted, general_path = 0, ""

    def __init__(self, end):
        self.script, self.prompt, self._end, self._tokens = [], [], end, []
        self.random, self.bias = np.random.default_rng(0), np.zeros(VOCAB, np.float32)

    def forward(self, steps):
        [(_, position, tokens, outputs, *_)] = steps
        self._tokens[position:] = tokens
        self.prompt = self.prompt or self._tokens[: len(self._tokens) * outputs]
        logits = self.random.normal(size=(outputs, VOCAB)).astype(np.float32) + self.bias
        if self.script is not None:
            logits[:, [*self.script, self._end][min(len(self.script), len(self._tokens) - len(self.prompt))]] = 100
        return logits

    def rescore(self, row, tokens):
        return None

    def reusable(self, slot, position):
        return position

    def copy(self, source, target, position):
        raise NotImplementedError("It has one slot.")

    def bookmark(self, slot):
        pass

    def release(self, slot):
        pass


class Scripted:
    def __init__(self, folder, template, end="<|im_end|>", tags=None, also=(), tokenizer=None):
        """`tags` become tokens of their own: by default, those that the template names."""
        self.tokenizer = tokenizer = tokenizer or byte_tokenizer()
        tokenizer.chat_template, tokenizer.bos_token = template, "<|endoftext|>"
        tags = sorted({*(_TAGS.findall(template) if tags is None else tags), *also})
        tokenizer.add_special_tokens({"eos_token": end, "extra_special_tokens": [tag for tag in tags if "|" in tag]})
        tokenizer.add_tokens(tags)
        checkpoint = Checkpoint.open(folder)
        checkpoint.tokenizer = lambda: tokenizer
        self.processor = Processor(checkpoint, "scripted", 16_384)
        self.decoder = ScriptedDecoder(tokenizer.eos_token_id)
        self._model = Model(self.processor, self.decoder)

    def stream(self, text, messages="Go", **settings):
        """With None for the text, it babbles."""
        script = self.tokenizer.encode(text) if isinstance(text, str) else text
        self.decoder.script, self.decoder.prompt = script, []
        return list(self._model.stream(messages, **{"temperature": 0, "max_tokens": 1500} | settings))

    def replies(self, requests):
        return self._model.replies(requests)

    def says(self, *arguments, **settings):
        return self.stream(*arguments, **settings)[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.decoder.prompt)
