"""Errors as the API reports them."""

from typing import Any

from quantui.core.errors import QuantUIError
from quantui.engine.errors import RequestError
from quantui.engine.pool import PoolFullError, UnloadedError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """Becomes a response in OpenAI's shape. The message names the cause, then the remedy."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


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
