"""The one exception that front ends show without a traceback."""

import re
from collections.abc import Collection

from quantui.core.front_end import remedy

_HUB_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{20,}|[A-Za-z0-9]{30,})")


class QuantUIError(Exception):
    """A failure that the user can mend. The message names the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote what was typed and what libraries say, and end up in logs.
        super().__init__(without_tokens(message.encode(errors="backslashreplace").decode()))


def without_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("hf_***", text)


def refuse_tokens(what: str, *typed: object) -> None:
    """For text that is about to be kept in a job's file or a result's record."""
    if any(_HUB_TOKEN.search(str(text)) for text in typed):
        instead = remedy(command="log in with `hf auth login` or set HF_TOKEN", page="give it in Quantize's Model step")
        raise QuantUIError(f"{what} holds a Hub token, which would be saved with the job. Leave it out, and {instead}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise QuantUIError(f"The {name} {value!r} is not supported. Choose one of {', '.join(map(str, choices))}.")


def require_range(name: str, value: object, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        fault = "is empty" if value in (None, "") else f"cannot be {value!r}"
        raise QuantUIError(f"The {name} {fault}. Give a whole number from {lowest:,} to {highest:,}.")
