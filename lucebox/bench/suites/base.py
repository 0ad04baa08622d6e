"""What a suite is given, and what it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lucebox.bench.client import Client
from lucebox.bench.connection import ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.prose import Prose

REPLY_RESERVE = 256  # These tokens of the context are kept free for the reply.
USABLE_CONTEXT_SHARE = 15 / 16  # A generated prompt may be longer than was asked for.
MIN_PROMPT_TOKENS = 64

Measurements = Iterator[Measurement]


@dataclass(frozen=True)
class SuiteConfig:
    client: Client
    runs: int = 3
    lengths: tuple[int, ...] = (512, 2048)  # of prompts, in tokens
    clients: tuple[int, ...] = (1, 2, 4)  # the numbers of concurrent requests
    turns: int = 6

    @cached_property
    def prose(self) -> Prose:
        return Prose(self.client)

    def fitting_lengths(self) -> list[int]:
        """Returns the prompt lengths in rising order, each clamped to the server's context."""
        context = self.client.context
        if not context:
            return sorted(set(self.lengths))
        longest = int(context * USABLE_CONTEXT_SHARE) - REPLY_RESERVE
        if longest < MIN_PROMPT_TOKENS:
            raise ServerError(f"a context of {context} tokens is too short to measure")
        return sorted({min(length, longest) for length in self.lengths})


def pass_rate(metric: str, case: str, outcomes: list[bool]) -> Measurement:
    samples = [float(outcome) for outcome in outcomes]
    return Measurement(metric=metric, case=case, unit="passed", samples=samples)
