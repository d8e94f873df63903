"""A model's tokenizer files as GGUF's `tokenizer.*` keys."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from quantui.checkpoint.headers import read_json_object
from quantui.checkpoint.source import Source
from quantui.errors import QuantUIError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp does not read how to split a text: it has each way built in, under a name.
_SPLITTINGS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "bytes"): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES, "bytes"): "tekken",
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def tokenizer_keys(source: Source, size: int) -> dict[str, Any]:
    """`size` is the number of rows in the embedding table. The source's side files must be there."""
    if not (source.folder / "tokenizer.json").exists():
        raise QuantUIError(
            f"{source.name} has no tokenizer.json, which GGUF is made from. "
            "Load its tokenizer in transformers and save it beside the weights with `save_pretrained`."
        )
    try:
        return _keys(source, size)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise QuantUIError(f"The tokenizer of {source.name} is malformed ({error!r}). Download it again.") from error


def _keys(source: Source, size: int) -> dict[str, Any]:
    tokenizer = read_json_object(source.folder / "tokenizer.json")
    settings = _optional(source.folder / "special_tokens_map.json") | _optional(source.folder / "tokenizer_config.json")
    keys = _algorithm(tokenizer, source.name)
    model = tokenizer["model"]
    added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    texts = {number: text for text, number in model["vocab"].items()}
    texts |= {number: token["content"] for number, token in added.items()}
    numbers = {text: number for number, text in texts.items() if number < size}
    bytes_as_tokens = {f"<0x{byte:02X}>" for byte in range(256)} if keys["model"] == "llama" else set()

    def kind(number: int) -> TokenType:
        if number not in texts:
            return TokenType.UNUSED
        if texts[number] in bytes_as_tokens:
            return TokenType.BYTE
        if texts[number] == model.get("unk_token"):
            return TokenType.UNKNOWN
        if number in added:
            return TokenType.CONTROL if added[number].get("special") else TokenType.USER_DEFINED
        return TokenType.NORMAL

    keys["tokens"] = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    keys["token_type"] = [int(kind(number)) for number in range(size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if keys["model"] == "llama":
        # It joins the pair whose result scores highest, so a token scores by the first merge that makes it.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        keys["scores"] = [-float(ranks.get(text, len(merges))) for text in keys["tokens"]]
    elif merges:
        keys["merges"] = [" ".join(pair) for pair in merges]
    keys |= _special_tokens(source, tokenizer, settings, numbers)
    template = _chat_template(source.folder, settings)
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | ({"tokenizer.chat_template": template} if template else {})


def _algorithm(tokenizer: dict[str, Any], name: str) -> dict[str, Any]:
    model = tokenizer["model"]
    normalizers = {step["type"] for step in _steps(tokenizer.get("normalizer"), "normalizers")}
    splitters = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    splitting = tuple(map(_describe, splitters))
    if model.get("type", "BPE") == "BPE":
        if splitting in _SPLITTINGS and normalizers <= {"NFC"}:
            return {"model": "gpt2", "pre": _SPLITTINGS[splitting], "normalizer.nfc": bool(normalizers)}
        if model.get("byte_fallback") and splitting in ((), ("Metaspace",)) and normalizers <= {"Prepend", "Replace"}:
            spaced = "Prepend" in normalizers or any(step.get("prepend_scheme") != "never" for step in splitters)
            return {"model": "llama", "pre": "default", "add_space_prefix": spaced}
    raise QuantUIError(
        f"{name} splits text in a way that QuantUI cannot describe to llama.cpp, which would then read other tokens. "
        "Choose another format."
    )


def _describe(splitter: dict[str, Any]) -> str:
    if splitter["type"] == "ByteLevel" and not splitter.get("add_prefix_space"):
        return "words" if splitter.get("use_regex", True) else "bytes"
    if splitter["type"] == "Digits" and splitter.get("individual_digits"):
        return "digits"
    return splitter["pattern"].get("Regex", "") if splitter["type"] == "Split" else splitter["type"]


def _special_tokens(
    source: Source, tokenizer: dict[str, Any], settings: dict[str, Any], numbers: dict[str, int]
) -> dict[str, Any]:
    known, ids = set(numbers.values()), {}
    for ours, theirs in _ROLES.items():
        token, fallback = settings.get(f"{ours}_token"), source.config.get(f"{ours}_token_id")
        ids[theirs] = numbers.get(token["content"] if isinstance(token, dict) else str(token), _listed(fallback)[0])
    templates = [step for step in _steps(tokenizer.get("post_processor"), "processors") if step.get("single")]
    opening = next((step["single"][0].get("SpecialToken") for step in templates), None)
    if opening:
        ids["bos"] = numbers[opening["id"]]
    # Chat models often name their end-of-turn token in only one of three places.
    configs = source.config, _optional(source.folder / "generation_config.json")
    stops = [stop for config in configs for stop in _listed(config.get("eos_token_id")) if stop != ids["eos"]]
    ids |= zip(("eot", "eom"), dict.fromkeys(stop for stop in stops if stop in known), strict=False)
    if ids["bos"] not in known:  # Or llama.cpp takes token 11.
        ids["bos"] = ids["eos"]
    keys = {f"{role}_token_id": number for role, number in ids.items() if number in known}
    return keys | {"add_bos_token": bool(opening), "add_eos_token": False}


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def _steps(node: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return node.get(key, [node]) if node else []


def _listed(ids: Any) -> list[Any]:
    return (ids or [None]) if isinstance(ids, list) else [ids]


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}
