"""What a generation yields, in this order: reasoning, text, calls, and one finish.

Where calls are streamed, each comes as it is written, so text may also follow one.
"""

from dataclasses import dataclass
from typing import Literal

from lucebox.runtime.request import RequestStats

CloseKind = Literal["natural", "soft", "hard"]
FinishReason = Literal["stop", "stop_string", "calls", "length", "context"]


@dataclass(frozen=True)
class TokenScore:
    data: bytes
    logprob: float | None  # None for the first token of an echoed prompt
    alternatives: tuple["TokenScore", ...] = ()


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str  # empty if there are only scores to report
    scores: tuple[TokenScore, ...] = ()


@dataclass(frozen=True)
class CallEvent:
    """A call is complete."""

    name: str
    arguments: str  # a JSON object, which starts with all that its deltas have said


@dataclass(frozen=True)
class CallDelta:
    """A streamed call has begun, or has grown. No other kind of event comes until it ends."""

    name: str
    arguments: str  # the next piece of the JSON


@dataclass(frozen=True)
class CallAbandoned:
    """A streamed call ends with its JSON unfinished, because it was cut off or makes no sense."""


@dataclass(frozen=True)
class CompressionStats:
    kept_tokens: int
    prompt_tokens: int
    seconds: float


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    token_ids: tuple[int, ...]  # all that was generated, hidden tokens too
    stats: RequestStats
    stop_string: str | None = None
    thinking_tokens: int = 0
    close_kind: CloseKind | None = None  # None if thinking was off
    degenerate: bool = False  # the reply was stopped because it went in a loop
    compression: CompressionStats | None = None

    @property
    def tokens(self) -> int:
        return len(self.token_ids)


Event = Reasoning | Text | CallDelta | CallEvent | CallAbandoned | Finish
Delivery = list[Event] | Exception  # what a choice hands its client at one time
