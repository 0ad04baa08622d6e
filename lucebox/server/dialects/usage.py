"""Every dialect's response gains these two extensions: `usage.timings` and `finish_details`."""

from collections.abc import Sequence
from typing import Literal, NotRequired

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.chat.events import CloseKind, Finish


class CompressionTimings(TypedDict):
    kept_tokens: NonNegativeInt
    prompt_tokens: NonNegativeInt
    ms: float


class Timings(TypedDict):
    prefill_ms: float
    decode_ms: float
    decode_tokens_per_sec: float
    drafted_tokens: NonNegativeInt
    accepted_tokens: NonNegativeInt
    acceptance_rate: float
    compression: NotRequired[CompressionTimings]


class FinishDetails(TypedDict):
    close_kind: CloseKind
    thinking_tokens: NonNegativeInt
    content_tokens: NonNegativeInt
    total_tokens: NonNegativeInt
    degenerate_decode: NotRequired[Literal[True]]


class WithFinishDetails(TypedDict):
    finish_details: NotRequired[FinishDetails]


def timings(finishes: Sequence[Finish]) -> Timings:
    """Sums up a request's choices. They run side by side, so the slowest one gives the time."""
    prefill_seconds = max(finish.stats.prefill_seconds for finish in finishes)
    decode_seconds = max(finish.stats.decode_seconds for finish in finishes)
    # A choice's first token comes from its prefill.
    decoded = sum(max(0, finish.tokens - 1) for finish in finishes)
    drafted = sum(finish.stats.drafted_tokens for finish in finishes)
    accepted = sum(finish.stats.accepted_tokens for finish in finishes)
    result: Timings = {
        "prefill_ms": _milliseconds(prefill_seconds),
        "decode_ms": _milliseconds(decode_seconds),
        "decode_tokens_per_sec": round(decoded / decode_seconds, 1) if decode_seconds else 0.0,
        "drafted_tokens": drafted,
        "accepted_tokens": accepted,
        "acceptance_rate": round(accepted / drafted, 3) if drafted else 0.0,
    }
    if compression := finishes[0].compression:
        result["compression"] = {
            "kept_tokens": compression.kept_tokens,
            "prompt_tokens": compression.prompt_tokens,
            "ms": _milliseconds(compression.seconds),
        }
    return result


def finish_details(finish: Finish) -> WithFinishDetails:
    """Returns the keys to merge into a response. There are none if thinking was off."""
    if finish.close_kind is None:
        return {}
    details: FinishDetails = {
        "close_kind": finish.close_kind,
        "thinking_tokens": finish.thinking_tokens,
        "content_tokens": finish.tokens - finish.thinking_tokens,
        "total_tokens": finish.tokens,
    }
    if finish.degenerate:
        details["degenerate_decode"] = True
    return {"finish_details": details}


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)
