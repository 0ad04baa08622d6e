"""What a suite is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lucebox.bench.client import Client, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.prose import Prose

REPLY_ROOM = 256  # tokens kept free for a reply, and for error in a prompt's length

Measures = Iterator[Measure]


@dataclass(frozen=True)
class Setup:
    client: Client
    runs: int = 3
    lengths: tuple[int, ...] = (512, 2048)  # of prompts
    clients: tuple[int, ...] = (1, 2, 4)
    turns: int = 6

    @cached_property
    def prose(self) -> Prose:
        return Prose(self.client)

    def fitting_lengths(self) -> list[int]:
        """Those beyond the server's context become the longest that it takes."""
        room = (self.client.context or 1 << 30) * 15 // 16 - REPLY_ROOM
        if room < 64:
            raise ServerError(f"a context of {self.client.context} tokens is too short to measure")
        return sorted({min(length, room) for length in self.lengths})


def passed(metric: str, case: str, outcomes: list[bool]) -> Measure:
    return Measure(metric=metric, case=case, unit="passed", samples=list(map(float, outcomes)))
