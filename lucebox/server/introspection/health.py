"""/health says whether to send the daemon requests, and /health/live whether to let it run."""

from typing import Literal, NotRequired

from pydantic import NonNegativeInt
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.progress import Progress
from lucebox.server.fleet import Startup
from lucebox.server.http.access_log import log_entry_of
from lucebox.server.http.errors import RETRY_HEADERS
from lucebox.server.http.writer import json_response


class LoadProgress(TypedDict):
    stage: str
    message: str
    done: NonNegativeInt | None
    total: NonNegativeInt | None


class Health(TypedDict):
    status: Literal["ok", "loading", "stopping", "failed"]
    progress: NotRequired[LoadProgress]


class Hello(TypedDict):
    """Claude Code asks for this to see whether the server can be reached."""

    message: str


def readiness_response(startup: Startup, request: Request) -> Response:
    health = _health(startup)
    if health["status"] == "ok":
        return json_response(health)
    response = json_response(health, 503)
    if health["status"] != "failed":
        log_entry_of(request.scope).is_routine = True
        response.headers.update(RETRY_HEADERS)
    return response


def liveness_response(startup: Startup) -> Response:
    """A restart would only begin a long load again, or cut a drain short."""
    return json_response(_health(startup), 503 if startup.failure else 200)


def _health(startup: Startup) -> Health:
    if startup.failure:
        return {"status": "failed"}
    default = startup.fleet.default.model if startup.fleet else None
    is_closed = default is not None and not default.is_alive
    if startup.is_draining or startup.closing_began.is_set() or is_closed:
        return {"status": "stopping"}
    if not startup.is_loading:
        return {"status": "ok"}
    return {"status": "loading", "progress": load_progress(startup.progress)}


def load_progress(progress: Progress) -> LoadProgress:
    return {
        "stage": progress.stage,
        "message": progress.message,
        "done": progress.done,
        "total": progress.total,
    }
