"""What a reply says of its request: the model's name, and where the time went."""

import time
from dataclasses import dataclass, field
from typing import cast

from lucebox.server.dialects.ollama.response import DoneReason, Durations, Ending


@dataclass
class Receipt:
    model: str = ""
    load_seconds: float = 0
    start_time: float = field(default_factory=time.monotonic)

    def durations(self) -> Durations:
        return {
            "total_duration": nanoseconds(time.monotonic() - self.start_time),
            "load_duration": nanoseconds(self.load_seconds),
        }

    def ending(self, reason: DoneReason) -> Ending:
        return cast(Ending, {"done_reason": reason, **self.durations()})


def nanoseconds(seconds: float) -> int:
    """The result is never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))
