"""/health says whether the engine runs, or how far the model's load has come."""

from typing import Literal, NotRequired

from pydantic import NonNegativeInt
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.server.holder import ModelHolder
from lucebox.server.http.access_log import log_entry_of
from lucebox.server.http.errors import RETRY_HEADERS, StillLoadingError
from lucebox.server.http.writer import json_response


class LoadProgress(TypedDict):
    stage: str
    message: str
    done: NonNegativeInt | None
    total: NonNegativeInt | None


class Health(TypedDict):
    status: Literal["ok", "loading", "failed"]
    progress: NotRequired[LoadProgress]


class Hello(TypedDict):
    """Claude Code asks for this to see whether the server can be reached."""

    message: str


def health_response(holder: ModelHolder, request: Request) -> Response:
    if holder.chat_engine and holder.chat_engine.is_alive:
        return json_response(Health(status="ok"))
    if not holder.is_loading:
        return json_response(Health(status="failed"), 503)

    progress = holder.progress
    log_entry_of(request.scope).error = StillLoadingError(progress)
    health: Health = {
        "status": "loading",
        "progress": {
            "stage": progress.stage,
            "message": progress.message,
            "done": progress.done,
            "total": progress.total,
        },
    }
    response = json_response(health, 503)
    response.headers.update(RETRY_HEADERS)
    return response
