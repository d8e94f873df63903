"""How text is cut into words before byte-level BPE. A GGUF file has only a name for it, `tokenizer.ggml.pre`."""

from typing import NamedTuple

WORDS, DIGITS, BYTES = "words", "digits", "bytes"
"""The steps that are no regular expression: GPT-2's own splitting into bytes, single digits, and bytes alone."""

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


class Splitting(NamedTuple):
    steps: tuple[str, ...]
    whole_words: bool = False
    """Whether a word that is a token is taken whole, whatever the merges make of it."""


def _uncased(digits: str, marks: str = "") -> tuple[str, ...]:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_ENDINGS}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*{_SPACES}", BYTES


def _cased(digits: str, ending: str = "", without_han: bool = False) -> tuple[str, ...]:
    upper, lower = (f"{each[:-1]}&&[^\\p{{Han}}]]" if without_han else each for each in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    han, slash = (r"[\p{Han}]+|", "") if without_han else ("", "/")
    return rf"{han}{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*{_SPACES}", BYTES


_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    BYTES,
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_SIGNS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Splitting((WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((DIGITS, WORDS)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 glm4 glm5": Splitting(
        _uncased(_THREE_DIGITS), whole_words=True
    ),
    "smaug-bpe dbrx chatglm-bpe": Splitting(_uncased(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": Splitting(_uncased(_ONE_DIGIT)),
    "qwen35": Splitting(_uncased(_ONE_DIGIT, marks=r"\p{M}")),
    "tekken": Splitting(_cased(_ONE_DIGIT), whole_words=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting(_cased(_THREE_DIGITS, f"{_ENDINGS}?")),
    "kimi-k2": Splitting(_cased(_THREE_DIGITS, f"{_ENDINGS}?", without_han=True)),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK3),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGITS, BYTES)),
    "deepseek-llm": Splitting(
        (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", rf"\s?{_SIGNS}+", r"\s+\z", _CJK, r"\p{N}+", BYTES)
    ),
    "seed-coder": Splitting((rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+{_SPACES}", BYTES)),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}", BYTES)),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}


def names_of(steps: tuple[str, ...]) -> dict[bool, str]:
    """The best known name for these steps, by `whole_words`."""
    return {each.whole_words: names.split()[0] for names, each in _NAMES.items() if each.steps == steps}
