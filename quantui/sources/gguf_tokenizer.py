"""The tokenizer that a GGUF file describes, as transformers' files. It gives the tokens that llama.cpp gives.

transformers' own reader takes a splitting that it does not know, such as SmolLM's, to be GPT-2's.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import TokenType

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_splitting import BYTES, DIGITS, SPLITTINGS, WORDS
from quantui.sources.headers import damaged

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Few files name more than one end token, so llama.cpp knows the others by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"}
_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"}
_ENDS |= {"<EOT>", "[EOT]", "[EOS]", "<eos>", "</s>", "<｜end▁of▁sentence｜>"}
_OPEN_WITH_BOS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "tekken"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_LONGEST_MERGED = 256
PHI3 = re.compile(r"(phi)-?3", re.IGNORECASE)
"""With this in a model's name, llama.cpp lets special tokens take the spaces after them."""
UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


class GgufTokenizer:
    def __init__(self, keys: Mapping[str, Any], rows: int, name: str) -> None:
        """`keys` are read with their vocabulary. `rows` are those of the embedding table."""
        self._keys, self._name = keys, name
        self._model, self._pre = self._key("model", str), self._key("pre", str, "") or "default"
        if self._model not in ("gpt2", "llama", "gemma4") or (self._model == "gpt2" and self._pre not in SPLITTINGS):
            raise QuantUIError(
                f"{name} has a tokenizer that QuantUI cannot follow ({self._model!r:.40}, split as {self._pre!r:.40}), "
                "so the model would be given other tokens than it knows. Run it in llama.cpp, or choose its original."
            )
        self._tokens = [text or f"[EMPTY_{number}]" for number, text in enumerate(self._list("tokens", str))]
        self._types = self._list("token_type", int, [int(TokenType.NORMAL)] * len(self._tokens))
        if not 0 < len(self._tokens) == len(self._types) == len(set(self._tokens)) <= rows:
            raise damaged(name, f"its {len(self._tokens):,} tokens repeat, or do not match their types or embeddings")
        while self._tokens and self._tokens[-1] == f"[PAD{len(self._tokens) - 1}]":  # They only fill the table.
            self._tokens.pop()
        self._ids = {text: number for number, text in enumerate(self._tokens)}
        self.ends = self._ends()
        """The tokens that end a reply."""

    def role(self, role: str) -> int | None:
        default = _SENTENCEPIECE_ROLES.get(role, -1) if self._model == "llama" else -1
        number = self._key(f"{role}_token_id", int, default)
        return number if 0 <= number < len(self._tokens) else None

    def files(self) -> dict[str, Any]:
        """By name: text, or the content of a JSON file."""
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        for ours, theirs in _ROLES.items():
            if (number := self.role(theirs)) is not None:
                settings[f"{ours}_token"] = self._tokens[number]
        rules = self._byte_level() if self._model == "gpt2" else self._sentencepiece()
        rules |= {"version": "1.0", "added_tokens": list(self._added()), "post_processor": self._around_a_text()}
        return {"tokenizer.json": rules, "tokenizer_config.json": settings} | dict(self._templates())

    def _key(self, key: str, kind: type, default: Any = None) -> Any:
        if type(value := self._keys.get(_PREFIX + key, default)) is not kind:
            raise damaged(self._name, f"its key {_PREFIX}{key} is missing or malformed")
        return value

    def _list(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        """A GGUF list has one type."""
        if (values := self._key(key, list, default)) and not isinstance(values[0], kind):
            raise damaged(self._name, f"its key {_PREFIX}{key} is malformed")
        return values

    def _ends(self) -> list[int]:
        texts = _ENDS & self._ids.keys()
        if "<|end|>" in texts and texts & {"<|call|>", "<|calls|>"}:  # There it ends a thought, and the reply follows.
            texts.remove("<|end|>")
        if "</s>" in texts and ("<|tool_response>" in texts or self._types[self._ids["</s>"]] == TokenType.NORMAL):
            texts.remove("</s>")  # It is HTML's tag.
        named = [*map(self.role, _ENDING_ROLES), *self._list("eos_token_ids", int, [])]
        found = (*named, *sorted(map(self._ids.__getitem__, texts)))
        return list(dict.fromkeys(each for each in found if each is not None and 0 <= each < len(self._tokens)))

    def _added(self) -> Iterator[dict[str, Any]]:
        strips = bool(PHI3.search(str(self._keys.get("general.name"))))
        ends = {number for number in self.ends if self._tokens[number] in _ENDS}
        for number, (text, kind) in enumerate(zip(self._tokens, self._types, strict=False)):
            if (special := kind in _SPECIAL or number in ends) or kind == TokenType.USER_DEFINED:
                flags = {"special": special, "rstrip": strips and text not in UNSTRIPPED_IN_PHI3}
                yield {
                    "id": number,
                    "content": text,
                    "single_word": False,
                    "lstrip": False,
                    "normalized": False,
                } | flags

    def _byte_level(self) -> dict[str, Any]:
        def step(kind: str) -> dict[str, Any]:
            if kind in (WORDS, BYTES):
                return {
                    "type": "ByteLevel",
                    "add_prefix_space": False,
                    "trim_offsets": False,
                    "use_regex": kind == WORDS,
                }
            if kind == DIGITS:
                return {"type": "Digits", "individual_digits": True}
            return {"type": "Split", "pattern": {"Regex": kind}, "behavior": "Isolated", "invert": False}

        splitting = SPLITTINGS[self._pre]
        return {
            "normalizer": {"type": "NFC"} if self._key("normalizer.nfc", bool, False) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": list(map(step, splitting.steps))},
            "model": self._bpe(self._stated_merges()) | {"ignore_merges": splitting.whole_words},
            "decoder": step(BYTES),
        }

    def _sentencepiece(self) -> dict[str, Any]:
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._model == "llama" and self._key("add_space_prefix", bool, True):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        merges, unknown = (
            self._scored_merges() if self._model == "llama" else self._stated_merges(),
            self.role("unknown"),
        )
        fallback = {"byte_fallback": True, "unk_token": None if unknown is None else self._tokens[unknown]}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "model": self._bpe(merges) | fallback,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _bpe(self, merges: Iterator[tuple[str, str]]) -> dict[str, Any]:
        ids = self._ids
        usable = (pair for pair in merges if pair[0] in ids and pair[1] in ids and pair[0] + pair[1] in ids)
        return {"type": "BPE", "vocab": ids, "merges": list(dict.fromkeys(usable))}

    def _stated_merges(self) -> Iterator[tuple[str, str]]:
        for merge in self._list("merges", str):
            cut = merge.find(" ", 1)
            yield merge[:cut], merge[cut + 1 :]

    def _scored_merges(self) -> Iterator[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the token that scores highest."""
        if len(scores := self._list("scores", int | float)) < len(self._tokens):
            raise damaged(self._name, "some of its tokens have no score")
        for number in sorted(range(len(self._tokens)), key=lambda number: -scores[number]):
            if len(text := self._tokens[number]) <= _LONGEST_MERGED and self._types[number] not in _SPECIAL:
                yield from ((text[:cut], text[cut:]) for cut in range(len(text) - 1, 0, -1))

    def _opening(self) -> str | None:
        """The token that llama.cpp puts before every text."""
        usual = self._model != "gpt2" or self._pre in _OPEN_WITH_BOS
        adds, number = self._model == "gemma4" or self._key("add_bos_token", bool, usual), self.role("bos")
        return self._tokens[number] if adds and number is not None else None

    def _around_a_text(self) -> dict[str, Any]:
        end = self.role("eos") if self._key("add_eos_token", bool, False) else None
        added = self._opening(), None if end is None else self._tokens[end]
        before, after = ([{"SpecialToken": {"id": text, "type_id": 0}}] if text else [] for text in added)
        first, second = ([*before, {"Sequence": {"id": which, "type_id": 0}}, *after] for which in "AB")
        tokens = {text: {"id": text, "ids": [self._ids[text]], "tokens": [text]} for text in added if text}
        return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}

    def _templates(self) -> Iterator[tuple[str, str]]:
        opening = self._opening()
        for key, template in self._keys.items():
            if (named := re.fullmatch(rf"{re.escape(_TEMPLATE)}(?:\.(\w{{1,64}}))?", key, re.ASCII)) and template:
                if not isinstance(template, str):
                    raise damaged(self._name, f"its key {key} is not text")
                if opening and opening not in template and "bos_token" not in template:
                    template = "{{ bos_token }}{# llama.cpp adds it. #}\n" + template
                yield f"additional_chat_templates/{named[1]}.jinja" if named[1] else "chat_template.jinja", template
