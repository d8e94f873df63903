"""An order's prompts as tokens, or the reason that this model cannot take it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.engine.generation import Setup
from quantui.engine.text import checked_turns, encode_text
from quantui.server.orders import ApiError, Order
from quantui.sources.chat_template import Chat, ChatTemplate


def prompts_of(setup: Setup, order: Order) -> list[list[int]]:
    if order.steering:
        with _blaming("logit_bias"):
            setup.check_vocabulary([token for token, _ in order.steering.logit_bias])
        with _blaming("stop_token_ids"):
            setup.check_vocabulary(order.steering.stop_token_ids)
    room = setup.context - (not order.echo_only)
    if order.chat is None:
        with _blaming("prompt"):
            encoded = (
                encode_text(setup.tokenizer, text, room) if isinstance(text, str) else text for text in order.texts
            )
            return [_fitting(setup, tokens, room, "prompt") for tokens in encoded]
    keywords = _keywords(setup.template, order.chat, order.reasoning_effort)
    with _blaming("messages"):
        chat = replace(order.chat, messages=checked_turns([*map(dict, order.chat.messages)]), keywords=keywords)
        return [_fitting(setup, setup.template.encode_within(chat, room), room, "messages")]


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except QuantUIError as error:
        raise ApiError(400, str(error), param=param) from error


def _fitting(setup: Setup, tokens: list[int] | None, room: int, param: str) -> list[int]:
    if tokens is None or len(tokens) > room:
        longer = remedy(command="serve the model with a longer --context", page="use `quantui serve --context`")
        message = (
            f"The prompt leaves no room for a reply in the maximum context length of {setup.context:,} tokens. "
            f"Shorten it, or {longer}."
        )
        raise ApiError(400, message, "context_length_exceeded", param)
    setup.check_tokens(tokens)
    return tokens


def _keywords(template: ChatTemplate, chat: Chat, effort: str | None) -> dict[str, Any]:
    with _blaming("chat_template_kwargs"):
        template.check_keywords(chat.keywords)
    if chat.keywords.get("documents") and not template.mentions("documents"):
        message = "The model's chat template has no place for documents. Put their text in a message."
        raise ApiError(400, message, "unsupported_parameter", "documents")
    return (_reasoning(template, effort) if effort else {}) | dict(chat.keywords)


def _reasoning(template: ChatTemplate, effort: str) -> dict[str, Any]:
    """A template may have levels, a switch, both or neither. A model that never reasons already obeys "none"."""
    levels, switch = template.mentions("reasoning_effort"), template.mentions("enable_thinking")
    reasons = template.mentions("think") or template.mentions("thinking")
    if levels or (effort == "none" and (switch or not reasons)):
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    mend = 'Leave it out, or give "none".' if switch else "Leave it out, or use chat_template_kwargs."
    message = f"The model's chat template has no reasoning_effort of {effort}. {mend}"
    raise ApiError(400, message, "unsupported_parameter", "reasoning_effort")
