"""Waits for a daemon that is loading its model, and shows its progress."""

import time
from typing import Literal

import httpx
from pydantic import BaseModel, ValidationError

from lucebox.console import console, progress_bar
from lucebox.errors import LuceboxError
from lucebox.progress import Progress

POLL_SECONDS = 0.25
HEALTH_TIMEOUT_SECONDS = 60  # A daemon answers /health at once, whatever else it is doing.


class HealthResponse(BaseModel):
    status: Literal["ok", "loading", "failed"]
    progress: Progress | None = None


def wait_for_load(http: httpx.Client, url: str) -> None:
    """Returns at once unless /health reports a load, in the way that lucebox does."""
    progress = _get_progress(http, url)
    if progress:
        console.print(f"Waiting for {url} to load its model")
    while progress:
        progress = _show_stage(progress, http, url)


def _show_stage(stage: Progress, http: httpx.Client, url: str) -> Progress | None:
    """Shows one stage of the load until it ends, and returns the next."""
    shown = stage.done or 0
    # A server must not be able to send escape sequences to the terminal.
    message = "".join(filter(str.isprintable, stage.message))
    with progress_bar(message, stage.total, shown) as advance:
        while True:
            time.sleep(POLL_SECONDS)
            latest = _get_progress(http, url)
            if not latest or latest.message != stage.message:
                return latest
            if latest.done is not None:
                advance(latest.done - shown)
                shown = latest.done


def _get_progress(http: httpx.Client, url: str) -> Progress | None:
    stopped = LuceboxError(f"{url} stopped before its model was loaded: see the server's log")
    try:
        response = http.get("/health", timeout=HEALTH_TIMEOUT_SECONDS)
        health = HealthResponse.model_validate_json(response.content)
    except httpx.TransportError:
        raise stopped from None
    except ValidationError:
        return None
    if health.status == "failed":
        raise stopped
    return health.progress if health.status == "loading" else None
