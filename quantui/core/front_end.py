"""Which front end this process works for, so that a remedy names a control that its reader has."""

import os

# In the environment, so that the app's child processes word their messages as the app does.
_VARIABLE = "QUANTUI_FRONT_END"


def word_for_the_page() -> None:
    os.environ[_VARIABLE] = "page"


def remedy(*, command: str, page: str) -> str:
    """`command` is for the command line and Python, whose options have the same names."""
    return page if os.environ.get(_VARIABLE) == "page" else command
