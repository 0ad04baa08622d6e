"""Waits for a daemon that is loading its model, and shows its progress."""

import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import httpx
from pydantic import BaseModel, ValidationError

from lucebox.console import console, printable, progress_bar
from lucebox.errors import LuceboxError
from lucebox.progress import Progress

POLL_SECONDS = 0.25
BETWEEN_TASKS = "preparing"  # This stage says nothing new, and would show again and again.
HEALTH_TIMEOUT_SECONDS = 60  # A daemon answers /health at once, whatever else it is doing.


class HealthResponse(BaseModel):
    status: Literal["ok", "loading", "stopping", "failed"]
    progress: Progress | None = None


def wait_for_load(http: httpx.Client, url: str) -> None:
    """Returns at once unless /health reports a load, in the way that lucebox does."""
    if progress := get_progress(http, url):
        console.print(f"Waiting for {url} to load its model")
        show_load(progress, partial(get_progress, http, url))


def show_load(progress: Progress | None, poll: Callable[[], Progress | None]) -> None:
    """Shows each stage of a load in turn, until `poll` reports none."""
    while progress:
        if progress.stage == BETWEEN_TASKS:
            time.sleep(POLL_SECONDS)
            progress = poll()
        else:
            progress = _show_stage(progress, poll)


def _show_stage(stage: Progress, poll: Callable[[], Progress | None]) -> Progress | None:
    """Shows one stage of the load until it ends, and returns the next."""
    shown = stage.done or 0
    with progress_bar(printable(stage.message), stage.total, shown) as advance:
        while True:
            time.sleep(POLL_SECONDS)
            latest = poll()
            if not latest or latest.message != stage.message:
                return latest
            if latest.done is not None:
                advance(latest.done - shown)
                shown = latest.done


def get_progress(http: httpx.Client, url: str) -> Progress | None:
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
