"""Errors, in the shape of the API that was called."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from localmla.chat.request import PromptTooLongError
from localmla.errors import InputError, LocalmlaError

TOO_LONG = "context_length_exceeded"
FAILURE = "localmla.failure"  # in the scope: the error, if any, that ended a request
_RETRY_AFTER_S = 2
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        *,
        reason: str = "",
    ) -> None:
        """A `message` may quote the request. The `reason`, a clause for the log, never does."""
        super().__init__(status, message)
        self.code, self.param, self.reason = code, param, reason
        if status in (429, 503):
            self.headers = {"Retry-After": str(_RETRY_AFTER_S)}
        elif status == 401:
            self.headers = {"WWW-Authenticate": "Bearer"}

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        match error:
            case ApiError():
                return error
            case PromptTooLongError():
                # Agents compact after this. Codex knows it by its code, Claude Code by its words.
                about = "about " if error.is_estimate else ""
                counts = f"{about}{error.prompt_tokens} tokens > {error.context} maximum"
                message = f"The prompt is too long: {counts}. Shorten it, or raise --context."
                return ApiError(400, message, TOO_LONG, reason=f"the prompt is too long ({counts})")
            case LocalmlaError():
                status = 400 if isinstance(error, InputError) else 500
                return ApiError(status, str(error), reason=error.reason)
        logging.getLogger("localmla").error("A request has met a bug.", exc_info=error)
        return ApiError(500, "A bug in localmla ended this request. The server's log has more.")

    def for_openai(self) -> dict[str, Any]:
        details = {"type": self._kind("server_error"), "param": self.param, "code": self.code}
        return {"error": {"message": self.detail, **details}}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self._kind("api_error"), "message": self.detail}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.detail}

    def for_log(self) -> str:
        if self.status_code >= 500:
            return self.detail
        # A `param` begins with a field that a route declares. A key inside it may be the user's.
        field = self.param and f"its field `{self.param.partition('.')[0]}` cannot be used"
        return f"Refused: {self.reason or field or 'its fields do not go together'}."

    def response(self, request: Request) -> JSONResponse:
        request.scope[FAILURE] = self
        if request.scope["path"].startswith("/api/"):
            body = self.for_ollama()
        else:
            body = self.for_anthropic() if speaks_anthropic(request) else self.for_openai()
        return JSONResponse(body, self.status_code, self.headers)

    def _kind(self, our_fault: str) -> str:
        usual = our_fault if self.status_code >= 500 else "invalid_request_error"
        return _KINDS.get(self.status_code, usual)


def speaks_anthropic(request: Request) -> bool:
    path = request.scope["path"]
    return path.startswith("/v1/messages") or "anthropic-version" in request.headers
