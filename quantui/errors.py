"""The one exception that front ends show without a traceback."""

import re

_HUB_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{20,}|[A-Za-z0-9]{30,})")


class QuantUIError(Exception):
    """A failure that the user can mend. The message names the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote what was typed and what libraries say, and end up in logs.
        printable = message.encode(errors="backslashreplace").decode()
        super().__init__(_HUB_TOKEN.sub("hf_***", printable))
