"""Making a side's messages fit a chat template, which needs the roles to alternate and a result for each call."""

from typing import Any

Messages = list[dict[str, Any]]


def followed_by(messages: Messages, asked: Messages) -> Messages:
    """Back to the last answer in words, and then what the user has `asked`.

    A question that got only reasoning or calls is joined to the new one. One that got nothing may have been refused.
    """
    end = max((place + 1 for place, each in enumerate(messages) if _answers(each)), default=0)
    kept, rest = messages[:end], messages[end:]
    if kept:
        kept[-1] = {key: value for key, value in kept[-1].items() if key != "tool_calls"}
    if any(each.get("reasoning_content") or each.get("tool_calls") for each in rest) and rest[0]["role"] == "user":
        asked = [asked[0] | {"content": _joined(rest[0]["content"], asked[0]["content"])}, *asked[1:]]
    return kept + asked


def _answers(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message["content"])


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_parts(first), *_parts("\n\n"), *_parts(second)]


def _parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
