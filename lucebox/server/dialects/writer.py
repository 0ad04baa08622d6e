"""What the dialects share on the way out: the writer's shape, event framing, errors and timings."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from lucebox.chat.events import Event, Finish
from lucebox.errors import ContextOverflowError, LuceboxError, RequestError

Json = dict[str, Any]


class Writer(ABC):
    """Turns one request's events into frames, and keeps the whole response up to date as it does.
    An unstreamed response is the same work with the frames thrown away."""

    named_events = False  # whether a frame's type is also the name of its event
    trailer = b""

    def start(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def write(self, choice: int, event: Event) -> Iterable[Json]: ...

    def end(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def whole(self) -> Json: ...

    def fail(self, error: Exception) -> Iterable[Json]:
        yield openai_error(error)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def encode(self, frames: Iterable[Json]) -> bytes:
        return b"".join(
            (b"event: %b\n" % frame["type"].encode() if self.named_events else b"")
            + b"data: %b\n\n" % orjson.dumps(frame)
            for frame in frames
        )


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def status_of(error: Exception) -> int:
    return error.status if isinstance(error, RequestError) else 500


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, LuceboxError) else "internal error: see the server's log"


def openai_error(error: Exception) -> Json:
    message, status = message_of(error), status_of(error)
    if isinstance(error, ContextOverflowError):  # clients match on these opening words
        message = (
            f"This model's maximum context length is {error.context} tokens. However, your "
            f"messages resulted in {error.prompt_tokens} tokens, which leaves no room for a reply."
        )
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def timings(finishes: Sequence[Finish]) -> Json:
    """Choices run side by side. A choice's first token comes from its prefill, not its decoding."""
    prefill = max((finish.stats.prefill_seconds for finish in finishes), default=0.0)
    decode = max((finish.stats.decode_seconds for finish in finishes), default=0.0)
    decoded = sum(max(0, finish.tokens - 1) for finish in finishes)
    drafted = sum(finish.stats.drafted_tokens for finish in finishes)
    accepted = sum(finish.stats.accepted_tokens for finish in finishes)
    return {
        "prefill_ms": round(1000 * prefill, 1),
        "decode_ms": round(1000 * decode, 1),
        "decode_tokens_per_sec": round(decoded / decode, 1) if decode else 0.0,
        "drafted_tokens": drafted,
        "accepted_tokens": accepted,
        "acceptance_rate": round(accepted / drafted, 3) if drafted else 0.0,
    } | _compression(finishes)


def _compression(finishes: Sequence[Finish]) -> Json:
    if not finishes or not finishes[0].compression:
        return {}
    stats = finishes[0].compression
    return {
        "compression": {
            "kept_tokens": stats.kept_tokens,
            "prompt_tokens": stats.prompt_tokens,
            "ms": round(1e3 * stats.seconds, 1),
        }
    }


def finish_details(finish: Finish) -> Json:
    """To merge into a response: empty if thinking was off."""
    if finish.close_kind is None:
        return {}
    details = {
        "close_kind": finish.close_kind,
        "thinking_tokens": finish.thinking_tokens,
        "content_tokens": finish.tokens - finish.thinking_tokens,
        "total_tokens": finish.tokens,
    }
    return {"finish_details": details | ({"degenerate_decode": True} if finish.degenerate else {})}
