"""Errors as the API reports them."""

from typing import Any

from quantui.core.errors import QuantUIError
from quantui.engine.errors import RequestError
from quantui.engine.pool import PoolFullError, UnloadedError

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """The message names the cause, then the remedy."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        # The shape has no code, so Anthropic's clients know by these words that they must shorten the chat.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}


def unsupported(what: str, param: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"QuantUI does not support {what}. {remedy}", "unsupported_parameter", param)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.code, error.param)
        case PoolFullError():
            return ApiError(429, str(error), "rate_limit_exceeded")
        case QuantUIError():
            return ApiError(503 if isinstance(error, UnloadedError) else 500, str(error))
    return ApiError(500, f"Unexpected {type(error).__name__}. The server's log has the details.")
