"""An error as the caller sees it: OpenAI's shape, with a stable code."""

import math
from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """The message names the cause and the fix. It never holds a key or a prompt."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float | None = None,
        should_retry: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s
        # Sent as `x-should-retry`, which overrides what the OpenAI SDKs conclude from the status.
        self.should_retry = should_retry

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = []
        if self.retry_after_s is not None:
            headers.append((b"retry-after", b"%d" % math.ceil(self.retry_after_s)))
        if self.should_retry is not None:
            headers.append((b"x-should-retry", b"true" if self.should_retry else b"false"))
        if self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        # A retry on the same connection would reach the same stopping replica.
        if self.status == 408 or self.code == "shutting_down":
            headers.append((b"connection", b"close"))
        return headers

    def body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": self.message,
                "type": _TYPES.get(self.status, default),
                "param": self.param,
                "code": self.code,
            }
        }


class PromptTooLong(ApiError):
    """`prompt_tokens` is an estimate. `context_tokens` is `None` if the backend has never said."""

    def __init__(
        self, message: str, param: str | None, prompt_tokens: int, context_tokens: int | None
    ) -> None:
        super().__init__(400, "context_length_exceeded", message, param=param)
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens


def invalid(message: str, param: str | None = None, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, message, param=param)


def shutting_down() -> ApiError:
    return ApiError(
        503, "shutting_down", "The gateway is shutting down. Send it again.", retry_after_s=1
    )
