"""Accounts for each request when it ends: one line in the log, and the metrics."""

import logging
import time
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lucebox.runtime.request import Request
from lucebox.server.dialects.writer import message_of
from lucebox.server.holder import StillLoadingError
from lucebox.server.introspection.metrics import Metrics

POLLED = ("/health", "/metrics")  # logged only when they fail
CLIENT_LEFT = 499  # before any status was sent; nginx's number

log = logging.getLogger(__name__)


@dataclass
class LogEntry:
    """What the handlers tell of a request."""

    status: int = CLIENT_LEFT
    jobs: list[Request] = field(default_factory=list)
    error: Exception | None = None
    first_output: float | None = None  # by time.monotonic


def entry_of(scope: Scope) -> LogEntry:
    entry: LogEntry = scope["journal"]
    return entry


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope["journal"] = LogEntry()
        began = time.monotonic()

        async def sending(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            if scope["type"] == "http":
                self._close(scope, entry, began)

    def _close(self, scope: Scope, entry: LogEntry, began: float) -> None:
        seconds = time.monotonic() - began
        # Never the path itself, or clients could make up any number of series.
        route = scope["route"].path_format if "route" in scope else "other"
        self._metrics.count_request(route, entry.status, seconds)
        self._metrics.count_jobs(entry.jobs, entry.first_output and entry.first_output - began)
        if not _is_poll(scope["method"], route, entry):
            request = f"{scope['method']} {scope['raw_path'].decode('latin-1')[:200]}"
            line = f"{request} {entry.status} {seconds:.2f}s{_outcome(entry)}"
            log.info("%s", line.encode("unicode_escape").decode())


def _is_poll(method: str, route: str, entry: LogEntry) -> bool:
    """Scripts and pages wait for a load by asking any of the GET routes over and over."""
    if isinstance(entry.error, StillLoadingError):
        return method != "POST"
    return route in POLLED and entry.status == 200


def _outcome(entry: LogEntry) -> str:
    text, jobs = "", entry.jobs
    if jobs:
        prompt = sum(job.sequence.prompt_length for job in jobs)
        cached = sum(job.stats.cached_tokens for job in jobs)
        reply = sum(len(job.sequence.tokens) for job in jobs) - prompt
        text = f", prompt {prompt} ({cached} cached), reply {reply}"
        if seconds := max(job.stats.decode_seconds for job in jobs):
            text += f" at {(reply - len(jobs)) / seconds:.1f} tokens/s"
    if entry.error:
        return f"{text}: {message_of(entry.error)[:200]}"
    return text if all(job.done for job in jobs) else f"{text}: cancelled"
