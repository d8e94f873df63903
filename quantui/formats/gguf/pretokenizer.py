"""How llama.cpp must cut text to get a tokenizer's tokens. It reads no rules: it has each way built in, by name."""

import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_splitting import BYTES, DIGITS, WORDS, names_of
from quantui.sources.gguf_tokenizer import SPACE, UNSTRIPPED_IN_PHI3

_KEEPING_MATCHES = (("Isolated", False), ("Isolated", True), ("Removed", True))
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def algorithm_keys(rules: dict[str, Any], name: str) -> dict[str, Any]:
    """`rules` is in the form of tokenizer.json."""
    model = rules["model"]
    plain = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    if plain and (keys := _byte_level(rules) or _sentencepiece(rules)):
        return keys
    raise QuantUIError(
        f"{name} splits text in a way that QuantUI cannot describe to llama.cpp, which would then read other tokens. "
        "Choose another format."
    )


def _byte_level(rules: dict[str, Any]) -> dict[str, Any] | None:
    names = names_of(tuple(map(_describe, _splitters(rules))))
    if not names or _normalizers(rules) not in ([], [{"type": "NFC"}]):
        return None
    (usual, name), own = next(iter(names.items())), rules["model"]["ignore_merges"]
    if own != usual and _whole_words_matter(rules):
        if own not in names:
            return None
        name = names[own]
    merges = [" ".join(pair) for pair in rules["model"]["merges"]]
    keys = {"model": "gpt2", "pre": name, "merges": merges, "add_space_prefix": False}
    return keys | {"normalizer.nfc": bool(_normalizers(rules))}


def _sentencepiece(rules: dict[str, Any]) -> dict[str, Any] | None:
    model, normalizers, splitters = rules["model"], _normalizers(rules), _splitters(rules)
    if not model["byte_fallback"] or (model["ignore_merges"] and _whole_words_matter(rules)):
        return None
    if [step.get("pattern") for step in splitters] == [_REPLACE["pattern"]] and _REPLACE in normalizers:
        splitters = []  # Gemma's splits at spaces, of which none are left by then.
    if not splitters and normalizers in ([_PREPEND, _REPLACE], [_REPLACE]):
        spaced = _PREPEND in normalizers
    elif [step.get("replacement") for step in splitters] == [SPACE] and not normalizers:
        if splitters[0]["split"] and any(SPACE in text[1:] for text in model["vocab"]):
            return None
        spaced = splitters[0]["prepend_scheme"] != "never"
    else:
        return None
    return {"model": "llama", "pre": "default", "add_space_prefix": spaced}


def gemma4_keys(keys: dict[str, Any], rules: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp follows the merges themselves in Gemma 4's SentencePiece, but within a line. Empty if that is wrong."""
    merges = rules["model"]["merges"]
    crossing = any(" " in text or ("\n" in text and text.strip("\n")) for text in map("".join, merges))
    if keys["model"] != "llama" or keys["add_space_prefix"] or crossing:
        return {}
    return {"model": "gemma4", "pre": "gemma4", "merges": [" ".join(pair) for pair in merges], "add_bos_token": True}


def was_trained_as_smollm(saved: dict[str, Any], rules: dict[str, Any]) -> bool:
    """transformers' GPT-2 class drops the `saved` rule that parts digits, which llama.cpp's converter keeps.

    With no token that joins a digit to anything, only a run of spaces before a digit shows it.
    """
    parted = [step.get("individual_digits") for step in _steps(saved.get("pre_tokenizer"), "pretokenizers")]
    return parted == [True, None] and not any(re.search("[0-9]", "".join(pair)) for pair in rules["model"]["merges"])


def adds_spaces_to(prompt: str, rules: dict[str, Any]) -> bool:
    """Whether llama.cpp's space after each added token of a SentencePiece model is one that the tokenizer lacks."""
    scheme = next((step.get("prepend_scheme") for step in _splitters(rules)), None)
    added = "|".join(re.escape(token["content"]) for token in rules["added_tokens"])
    after = {"first": f"(?!{added}).", "always": " "}.get(str(scheme))
    return bool(added and after and re.search(f"(?:{added}){after}", prompt, re.DOTALL))


def strips_as_phi3(added: Collection[AddedToken], rules: dict[str, Any], name: str) -> bool:
    """Refuses added tokens that take or need the spaces around them. GGUF has no key for that.

    llama.cpp knows one such rule, which it applies to a model with Phi-3 in its name.
    """
    texts = {token.content for token in added}
    flags = {flag: {each.content for each in added if getattr(each, flag)} for flag in ("lstrip", "single_word")}
    if _PREPEND in _normalizers(rules):  # They then match only after a space, which they take.
        flags["normalized"] = {token.content for token in added if token.normalized}
    stripping = {token.content for token in added if token.rstrip}
    known = {"</s>", *UNSTRIPPED_IN_PHI3} <= texts | rules["model"]["vocab"].keys()
    as_phi3 = known and bool(stripping) and stripping == texts - UNSTRIPPED_IN_PHI3
    flags["rstrip"] = set() if as_phi3 else stripping
    if found := {flag: tokens for flag, tokens in flags.items() if tokens}:
        first, *others = sorted(set().union(*found.values()))
        raise QuantUIError(
            f"{name} sets {' and '.join(found)} on the token {first!r:.60}{f' and {len(others)} more' * bool(others)}. "
            "GGUF cannot say so, and llama.cpp would read other tokens around them. Choose another format, or, if "
            "the model does as well without, make each of those settings false in a copy of its tokenizer files."
        )
    return as_phi3


def _whole_words_matter(rules: dict[str, Any]) -> bool:
    """Whether the merges fail to reach some token that can be a whole word."""
    model = rules["model"]
    merging, whole = (
        Tokenizer.from_str(json.dumps(rules | {"model": model | {"ignore_merges": taken}})) for taken in (False, True)
    )
    decoder = decoders.Metaspace() if model["byte_fallback"] else decoders.ByteLevel()
    missed = (decoder.decode([text]) for text in model["vocab"] if len(merging.model.tokenize(text)) > 1)
    return any(merging.encode(word).ids != whole.encode(word).ids for word in missed)


def _describe(splitter: dict[str, Any]) -> str:
    if splitter["type"] == "ByteLevel" and not splitter["add_prefix_space"]:
        return WORDS if splitter["use_regex"] else BYTES
    if splitter["type"] == "Digits" and splitter["individual_digits"]:
        return DIGITS
    if splitter["type"] == "Split" and (splitter["behavior"], splitter["invert"]) in _KEEPING_MATCHES:
        return splitter["pattern"].get("Regex", "").replace("\r\n", r"\r\n")
    return splitter["type"]


def _splitters(rules: dict[str, Any]) -> list[dict[str, Any]]:
    return _steps(rules["pre_tokenizer"], "pretokenizers")


def _normalizers(rules: dict[str, Any]) -> list[dict[str, Any]]:
    return _steps(rules["normalizer"], "normalizers")


def _steps(node: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return node.get(key, [node]) if node else []
