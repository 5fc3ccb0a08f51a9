"""The server's errors, in the JSON format of OpenAI's API."""

from typing import Any

from woqtool.base.errors import InputError

KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(InputError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, param, code="unsupported_parameter")


def busy(cause: str) -> ApiError:
    return ApiError(f"{cause} Try again shortly.", status=429, code="rate_limit_exceeded")


def internal(error: BaseException) -> ApiError:
    """Another library's message may quote a prompt, so only the type of such an error is given."""
    cause = str(error) if isinstance(error, InputError) else f"The server failed with {type(error).__name__}."
    return ApiError(cause, status=500)
