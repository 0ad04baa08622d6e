"""What a generation yields, in this order: reasoning, text, calls, and one finish."""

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
    name: str
    arguments: str  # a JSON object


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


Event = Reasoning | Text | CallEvent | Finish
Delivery = list[Event] | Exception  # what a choice hands its client at one time
