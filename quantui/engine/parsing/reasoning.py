"""How a family sets its reasoning apart."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str
    answer_openings: tuple[str, ...] = ()
    """If the answer has a header too. The first is the usual one."""

    def changed(self, change: Callable[[str], str]) -> "ReasoningFormat":
        return ReasoningFormat(change(self.opening), change(self.closing), tuple(map(change, self.answer_openings)))


HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    tuple(f"<|channel|>{header}<|message|>" for header in ("final", "commentary", "final <|constrain|>json")),
)
THINK = ReasoningFormat("<think>", "</think>")
_OTHERS = (
    HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)


def reasoning_format(template: str, tokens: Collection[str]) -> ReasoningFormat | None:
    """None if nothing in the chat template suggests that the model reasons. `tokens` are the added ones."""
    if known := next((each for each in _OTHERS if each.opening in template), None):
        return known
    if tag := re.search(r"</?((?:\w+:)?think(?::\w+)?)>", template):
        return ReasoningFormat(f"<{tag[1]}>", f"</{tag[1]}>")
    # A template may build its tags from parts.
    named = (re.fullmatch(r"</((?:\w+:)?think(?::\w+)?)>", token) for token in tokens if "think" in template)
    return next((ReasoningFormat(f"<{tag[1]}>", tag[0]) for tag in named if tag), None)
