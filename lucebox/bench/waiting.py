"""Waits for a daemon that is loading its model, and shows how far it is."""

import time
from typing import Literal

import httpx
from pydantic import BaseModel, ValidationError

from lucebox.console import console, progress_bar
from lucebox.errors import LuceboxError
from lucebox.progress import Progress

POLL_SECONDS = 0.25
ANSWER_SECONDS = 60  # a daemon answers /health at once, whatever else it is doing


class Health(BaseModel):
    status: Literal["ok", "loading", "failed"]
    progress: Progress | None = None


def wait_for_load(http: httpx.Client, url: str) -> None:
    """Returns at once unless /health reports a load, in the way that lucebox does."""
    progress = _progress(http, url)
    if progress:
        console.print(f"Waiting for {url} to load its model")
    while progress:
        progress = _follow(progress, http, url)


def _follow(task: Progress, http: httpx.Client, url: str) -> Progress | None:
    """Shows one task of the load until it ends, and returns the next."""
    shown = task.done or 0
    message = "".join(filter(str.isprintable, task.message))  # it must not drive the terminal
    with progress_bar(message, task.total, shown) as advance:
        while True:
            time.sleep(POLL_SECONDS)
            latest = _progress(http, url)
            if not latest or latest.message != task.message:
                return latest
            if latest.done is not None:
                advance(latest.done - shown)
                shown = latest.done


def _progress(http: httpx.Client, url: str) -> Progress | None:
    stopped = LuceboxError(f"{url} stopped before its model was loaded: see the server's log")
    try:
        health = Health.model_validate_json(http.get("/health", timeout=ANSWER_SECONDS).content)
    except httpx.TransportError:
        raise stopped from None
    except ValidationError:
        return None
    if health.status == "failed":
        raise stopped
    return health.progress if health.status == "loading" else None
