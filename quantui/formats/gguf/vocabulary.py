"""A tokenizer's tokens and their roles, as GGUF's `tokenizer.ggml.*` keys."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gguf import TokenType

from quantui.core.errors import QuantUIError
from quantui.sources.gguf_tokenizer import SPACE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# GGUF's own spelling.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# llama.cpp ends a reply at a token in any of these roles, and has no list. The last three otherwise serve only infill.
_ENDING_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDS_BY_NAME = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<EOT>"}
_CODE_LLAMA_END = f"{SPACE}<EOT>"
# llama.cpp's converter makes these control tokens even where a tokenizer does not call them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
# llama.cpp hides control tokens, and must see these to find Gemma 4's thoughts and tool calls in a reply.
_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def token_keys(tokenizer: "PreTrainedTokenizerBase", model: dict[str, Any], size: int, scored: bool) -> dict[str, Any]:
    """`model` is that of tokenizer.json, and `size` the number of rows in the embedding table."""
    added = tokenizer.added_tokens_decoder
    texts = {number: text for text, number in model["vocab"].items()}
    texts |= {number: token.content for number, token in added.items()}

    def entry(number: int) -> tuple[str, TokenType]:
        text = texts.get(number)
        if text is None:
            return f"[PAD{number}]", TokenType.UNUSED
        if scored and _BYTE.fullmatch(text):
            return text, TokenType.BYTE
        if number not in added:
            return text, TokenType.UNKNOWN if text == model["unk_token"] else TokenType.NORMAL
        if (added[number].special or _LOOKS_SPECIAL.fullmatch(text)) and not _SHOWN.fullmatch(text):
            return text, TokenType.CONTROL
        return text.replace(SPACE, " "), TokenType.USER_DEFINED  # It is matched and printed as it stands.

    tokens, kinds = zip(*map(entry, range(size)), strict=True)
    keys: dict[str, Any] = {"tokens": list(tokens), "token_type": list(map(int, kinds))}
    if scored:
        # It joins the pair whose result scores highest, so a token scores by the first merge that makes it.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        keys["scores"] = [-float(ranks.get(text, len(model["merges"]))) for text in tokens]
    return keys


def role_keys(
    tokenizer: "PreTrainedTokenizerBase", config: Mapping[str, Any], ends: Sequence[int], tokens: list[str], name: str
) -> dict[str, Any]:
    """`ends` are the end tokens that the configs name."""

    def known(*numbers: Any) -> list[int]:
        return list(dict.fromkeys(each for each in numbers if type(each) is int and 0 <= each < len(tokens)))

    ids = {
        theirs: known(getattr(tokenizer, f"{ours}_token_id"), config.get(f"{ours}_token_id"))
        for ours, theirs in _ROLES.items()
    }
    before, after = _around_a_text(tokenizer, name)
    ends = known(*after, *ids["eos"], *ends, *(number for number, text in enumerate(tokens) if text == _CODE_LLAMA_END))
    ids["bos"], ids["eos"] = known(*before, *ids["bos"], *ends), ends  # With no BOS, llama.cpp takes token 11.
    pair = tokenizer("a", "a").input_ids[len(before) :]
    separates = [] if after else [number for number in (*ids["seperator"], *ends[:1]) if number in pair]
    ids["seperator"] += separates
    keys: dict[str, Any] = {f"{role}_token_id": numbers[0] for role, numbers in ids.items() if numbers}
    keys |= _other_ends(ends[1:], tokens, name)
    if len(ends) > 1:  # Ollama's own engine reads these, and none of the roles.
        keys["eos_token_ids"] = ends
    return keys | {"add_bos_token": bool(before), "add_eos_token": bool(after), "add_sep_token": bool(separates)}


def _around_a_text(tokenizer: "PreTrainedTokenizerBase", name: str) -> tuple[list[int], list[int]]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    own = [place for place, added in enumerate(encoded.special_tokens_mask) if not added] or [len(encoded.input_ids)]
    before, after = encoded.input_ids[: own[0]], encoded.input_ids[own[-1] + 1 :]
    if len(before) > 1 or len(after) > 1:
        raise QuantUIError(
            f"The tokenizer of {name} adds several tokens at one end of every text, and llama.cpp adds only one. "
            "Choose another format."
        )
    return before, after


def _other_ends(ends: Sequence[int], tokens: list[str], name: str) -> dict[str, int]:
    if len(ends) > 2:  # Infill's roles go only to tokens that need them.
        ends = [number for number in ends if tokens[number] not in _ENDS_BY_NAME]
    if len(ends) > len(_ENDING_ROLES):
        raise QuantUIError(
            f"{name} has {len(ends) + 1} end tokens, and llama.cpp can be told of {len(_ENDING_ROLES) + 1}. Choose "
            "another format, or shorten eos_token_id in a copy of its generation_config.json and config.json."
        )
    return {f"{role}_token_id": number for role, number in zip(_ENDING_ROLES, ends, strict=False)}
