"""Accounts for each request when it ends: one line in the log, and the metrics."""

import logging
import time
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lucebox.chat.generation import Generation
from lucebox.runtime.request import RequestStats
from lucebox.server.dialects.writer import message_of
from lucebox.server.holder import StillLoadingError
from lucebox.server.introspection.metrics import Metrics

POLLED = ("/health", "/metrics")  # these routes are logged only when they fail
CLIENT_LEFT = 499  # nginx's status for a client that left before any status was sent
MAX_QUOTED = 200  # characters of a path or an error

log = logging.getLogger(__name__)


@dataclass
class LogEntry:
    """What the handlers record about a request, for its line in the log."""

    status: int = CLIENT_LEFT
    generation: Generation | None = None
    error: Exception | None = None
    first_output: float | None = None  # when it came, by time.monotonic


def entry_of(scope: Scope) -> LogEntry:
    entry: LogEntry = scope["log_entry"]
    return entry


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = LogEntry()
        scope["log_entry"] = entry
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
        if entry.generation:
            first_output_seconds = entry.first_output - began if entry.first_output else None
            self._metrics.count_generation(entry.generation.stats, first_output_seconds)
        if not _is_poll(scope["method"], route, entry):
            request = f"{scope['method']} {scope['raw_path'].decode('latin-1')[:MAX_QUOTED]}"
            line = f"{request} {entry.status} {seconds:.2f}s{_outcome(entry)}"
            log.info("%s", line.encode("unicode_escape").decode())


def _is_poll(method: str, route: str, entry: LogEntry) -> bool:
    """Scripts and pages wait for a load by asking any of the GET routes over and over."""
    if isinstance(entry.error, StillLoadingError):
        return method != "POST"
    return route in POLLED and entry.status == 200


def _outcome(entry: LogEntry) -> str:
    generation = entry.generation
    text = _token_counts(generation.stats) if generation else ""
    if entry.error:
        return f"{text}: {message_of(entry.error)[:MAX_QUOTED]}"
    if generation and not generation.is_finished:
        return f"{text}: cancelled"
    return text


def _token_counts(choices: list[RequestStats]) -> str:
    if not choices:
        return ""
    prompt = sum(stats.prompt_tokens for stats in choices)
    cached = sum(stats.cached_tokens for stats in choices)
    reply = sum(stats.generated_tokens for stats in choices)
    text = f", prompt {prompt} ({cached} cached), reply {reply}"
    if seconds := max(stats.decode_seconds for stats in choices):
        decoded = reply - len(choices)  # each choice's first token comes from its prefill
        text += f" at {decoded / seconds:.1f} tokens/s"
    return text
