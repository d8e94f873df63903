"""Refusals that name the part of a request at fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from quantui.core.errors import QuantUIError


class RequestError(QuantUIError):
    """The model cannot take this request. `param` and `code` are in OpenAI's terms."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except QuantUIError as error:
        raise RequestError(str(error), param) from error
