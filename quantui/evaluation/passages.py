"""The places in a scoring text where a quantized model strays most from its source."""

import math
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from quantui.results.record import Passage

KEPT = 5
_BEFORE, _AFTER = 24, 6
_LEAST_CONTEXT = 8  # With less, both models are guessing, and a reader has nothing to go on.
_LEAST_KL = 1e-6


class Positions(NamedTuple):
    """A value for each position of a window."""

    kl: Tensor
    source_loss: Tensor
    loss: Tensor
    source_log_chance: Tensor
    source_choice: Tensor
    log_chance: Tensor
    choice: Tensor


def worst_passages(
    so_far: tuple[Passage, ...], window: list[int], found: Positions, tokenizer: PreTrainedTokenizerBase
) -> tuple[Passage, ...]:
    """The worst of those so far and of this window's. No two of a window overlap."""

    def text(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def following(context: list[int], tokens: list[int]) -> str:
        # Decoded alone, a token may lose its leading space.
        before, whole = text(context), text(context + tokens)
        return whole[len(before) :] if whole.startswith(before) else text(tokens)

    passages, remaining = list(so_far), found.kl.clone()
    remaining[: min(_LEAST_CONTEXT - 1, len(remaining) // 2)] = 0
    for _ in range(KEPT):
        at = int(remaining.argmax())
        if not remaining[at] > _LEAST_KL:
            break
        context = window[max(0, at + 1 - _BEFORE) : at + 1]
        passages.append(
            Passage(
                before=text(context).lstrip("\ufffd"),
                after=following(context, window[at + 1 : at + 1 + _AFTER]).rstrip("\ufffd"),
                kl=float(found.kl[at]),
                source_choice=following(context, [int(found.source_choice[at])]),
                source_chance=math.exp(found.source_log_chance[at]),
                choice=following(context, [int(found.choice[at])]),
                chance=math.exp(found.log_chance[at]),
            )
        )
        remaining[max(0, at - _BEFORE - _AFTER) : at + _BEFORE + _AFTER] = 0
    return tuple(sorted(passages, key=lambda passage: passage.kl, reverse=True)[:KEPT])
