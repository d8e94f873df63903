"""The one exception that front ends show without a traceback."""


class QuantUIError(Exception):
    """A failure that the user can mend. The message names the cause, then the remedy."""
