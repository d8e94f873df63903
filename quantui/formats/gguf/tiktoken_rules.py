"""A tokenizer of a model's own code that only wraps tiktoken, as Kimi's does, restated as merges that GGUF can hold."""

from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "It's 12345.6 km, 你好\n\n\tdef f(x):  return x"


def with_merges(own: Any) -> "PreTrainedTokenizerBase | None":
    """None if it is of another kind, or changes a text before tiktoken gets it."""
    import tiktoken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = next((each for each in vars(own).values() if isinstance(each, tiktoken.Encoding)), None)
    if encoding is None:
        return None
    converter: Any = TikTokenConverter(pattern=encoding._pat_str)
    converter.load_tiktoken_bpe = lambda _: encoding._mergeable_ranks
    rules, added = converter.converted(), encoding._special_tokens
    plain = {token.content for token in own.added_tokens_decoder.values() if not token.special}
    for text in sorted(added, key=added.__getitem__):
        rules.add_tokens([AddedToken(text, special=text not in plain, normalized=False)])
    roles = {role: token for role, token in own.special_tokens_map.items() if isinstance(token, str)}
    restated = PreTrainedTokenizerFast(tokenizer_object=rules, chat_template=own.chat_template, **roles)
    same = all(rules.token_to_id(text) == number for text, number in added.items())
    return restated if same and restated(_PROBE).input_ids == own(_PROBE).input_ids else None
