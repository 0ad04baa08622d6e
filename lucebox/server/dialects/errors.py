"""Turns an exception into the error object of the dialect that the client speaks."""

from typing import Literal

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.errors import ContextOverflowError, RequestError
from lucebox.server.http.access_log import log_entry_of
from lucebox.server.http.errors import RETRY_HEADERS, message_of, status_of
from lucebox.server.http.writer import JsonObject, json_response

CLAUDE_CODE_PROBE = "/api/hello"  # Every other path under /api is Ollama's.
PARTIAL_COUNT = "Counting stopped there."
ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class OpenAIErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


class OllamaError(TypedDict):
    error: str


def openai_error(error: Exception) -> OpenAIError:
    detail: OpenAIErrorDetail = {
        "message": message_of(error),
        "type": "invalid_request_error" if status_of(error) < 500 else "server_error",
        "param": None,
        "code": None,
    }
    if isinstance(error, RequestError):
        detail["param"] = error.param
        detail["code"] = error.code
    if isinstance(error, ContextOverflowError):
        # Clients match on the start of this message.
        detail["message"] = (
            f"This model's maximum context length is {error.context} tokens. However, your "
            f"messages resulted in {error.prompt_tokens} tokens, which leaves no room for a reply."
        )
        if not error.is_whole_count:
            detail["message"] += f" {PARTIAL_COUNT}"
    return {"error": detail}


def anthropic_error(error: Exception) -> AnthropicError:
    message = message_of(error)
    if isinstance(error, ContextOverflowError):
        # Only this wording makes Claude Code compact its history.
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum"
        if not error.is_whole_count:
            message += f". {PARTIAL_COUNT}"
    error_type = ANTHROPIC_ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


def ollama_error(error: Exception) -> OllamaError:
    return {"error": message_of(error)}


def error_response(request: Request, error: Exception) -> Response:
    """Answers in the dialect of the route that was called, and tells the access log why."""
    path = request.scope["path"]
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        error = RequestError(f"{error.detail}: {request.method} {path}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("the body was cut off")
    log_entry_of(request.scope).error = error

    status = status_of(error)
    if status == 503:
        headers.update(RETRY_HEADERS)
    response = json_response(_error_object(request, error), status)
    response.headers.update(headers)
    return response


def _error_object(request: Request, error: Exception) -> JsonObject:
    path = request.scope["path"]
    if path.startswith("/api/") and path != CLAUDE_CODE_PROBE:
        return ollama_error(error)
    is_messages_route = path.removeprefix("/v1").startswith("/messages")
    is_anthropic = is_messages_route or "anthropic-version" in request.headers
    return anthropic_error(error) if is_anthropic else openai_error(error)
