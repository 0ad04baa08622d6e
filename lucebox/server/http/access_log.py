"""Accounts for each request when it ends, with one line in the log and in the metrics."""

import logging
import time
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lucebox.chat.generation import Generation
from lucebox.runtime.request import RequestStats
from lucebox.server.http.errors import StillLoadingError, message_of
from lucebox.server.http.metrics import RequestMetrics

# These are logged only when they fail.
POLLED_ROUTES = (
    *("/health", "/health/live", "/metrics", "/v1/loads", "/loads"),
    *("/v1/models", "/models", "/v1/models/{model}", "/models/{model}"),
    *("/api/ps", "/api/tags", "/api/version"),
    *("/page/markdown", "/page/assets/{version}/{name}"),
)
CLIENT_CLOSED_REQUEST = 499  # This is nginx's status for a client that left before it got one.
MAX_QUOTED_CHARACTERS = 200  # A path or an error is cut to this length.

log = logging.getLogger(__name__)


@dataclass
class LogEntry:
    """The handlers record here what the log and the metrics need to know of a request."""

    status: int = CLIENT_CLOSED_REQUEST
    model: str = ""  # unless it is the default
    generation: Generation | None = None
    input_tokens: int = 0  # An embedding or reranking model has read so many.
    error: Exception | None = None
    is_routine: bool = False  # A poll's answer is no news, whatever its status.
    first_output_time: float | None = None  # This is a reading of `time.monotonic`.


def log_entry_of(scope: Scope) -> LogEntry:
    entry: LogEntry = scope["log_entry"]
    return entry


class AccessLog:
    """This ASGI middleware must be the outermost, since all the others use its entry."""

    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = LogEntry()
        scope["log_entry"] = entry
        start_time = time.monotonic()

        async def send_and_note_status(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            if scope["type"] == "http":
                self._record(scope, entry, start_time)
            # The scope lies in a cycle, which would keep a request's images until it is collected.
            entry.generation = None
            entry.error = None

    def _record(self, scope: Scope, entry: LogEntry, start_time: float) -> None:
        seconds = time.monotonic() - start_time
        # The label is never the path itself, or clients could make up any number of series.
        route = scope["route"].path_format if "route" in scope else "other"
        self._metrics.count_request(route, entry.status, seconds)
        self._metrics.count_input_tokens(entry.input_tokens)
        if entry.generation:
            self._metrics.count_tokens(entry.generation.stats)
            if entry.first_output_time:
                self._metrics.observe_first_output(entry.first_output_time - start_time)

        if not _is_poll(scope["method"], route, entry):
            path = scope["raw_path"].decode("latin-1")[:MAX_QUOTED_CHARACTERS]
            line = f"{scope['method']} {path} {entry.status} {seconds:.2f}s{_outcome(entry)}"
            log.info("%s", line.encode("unicode_escape").decode())


def _is_poll(method: str, route: str, entry: LogEntry) -> bool:
    if isinstance(entry.error, StillLoadingError):
        # Scripts and pages wait for a load by asking any of the GET routes over and over.
        return method in ("GET", "HEAD")
    return route in POLLED_ROUTES and (entry.status == 200 or entry.is_routine)


def _outcome(entry: LogEntry) -> str:
    generation = entry.generation
    text = _token_counts(generation.stats) if generation else ""
    if entry.input_tokens:
        text = f", input {entry.input_tokens}"
    if entry.model:
        text = f", {entry.model}{text}"
    if entry.error:
        return f"{text}: {message_of(entry.error)[:MAX_QUOTED_CHARACTERS]}"
    if generation and not generation.is_finished:
        return f"{text}: cancelled"
    return text


def _token_counts(choices: list[RequestStats]) -> str:
    if not choices:
        return ""
    prompt = sum(stats.prompt_tokens for stats in choices)
    cached = sum(stats.cached_tokens for stats in choices)
    generated = sum(stats.generated_tokens for stats in choices)
    text = f", prompt {prompt} ({cached} cached), reply {generated}"
    decode_seconds = max(stats.decode_seconds for stats in choices)
    if decode_seconds:
        decoded = generated - len(choices)  # Each choice's first token comes from its prefill.
        text += f" at {decoded / decode_seconds:.1f} tokens/s"
    return text
