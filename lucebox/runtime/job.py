"""One generation, and the listener that steers it and takes its tokens."""

import time
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lucebox.engine import NONE, Pick, Row, Sequence
from lucebox.errors import EngineError


class Steering(NamedTuple):
    """What the next token must obey."""

    forced: int = NONE
    forced_rank: int = 0  # if above 0, force only a token that is among this many best
    mask: bytes | None = None


@dataclass(frozen=True)
class Timings:
    prefill_seconds: float  # from the first step to the first token
    decode_seconds: float  # from there to the last token


class Listener(Protocol):
    """Called on the engine's thread, between steps, so that it decides before the next token."""

    def steer(self) -> Steering: ...

    def take_prompt_score(self, pick: Pick) -> None: ...

    def take(self, pick: Pick) -> bool:
        """Returns whether to go on."""

    def finish(self, timings: Timings) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Job:
    def __init__(self, sequence: Sequence, listener: Listener, score_prompt: bool = False) -> None:
        self.sequence = sequence
        self.listener = listener
        self.computed = 0  # positions whose keys and values are in the pages
        self.cancelled = False  # set from any thread
        # The first position whose pick has not been heard. Those before it may be computed again
        # after a preemption, but silently.
        self._next_output = 0 if score_prompt else sequence.prompt_length - 1
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def pending(self) -> int:
        return len(self.sequence.tokens) - self.computed

    def rows(self, count: int, outputs: int, sequence_index: int, first_row: int) -> list[Row]:
        """The next rows to compute: up to `count`, with up to `outputs` picks."""
        if self._started is None:
            self._started = time.perf_counter()
        tokens = self.sequence.tokens
        rows: list[Row] = []
        for position in range(
            self.computed, min(self.computed + count, self._next_output + outputs)
        ):
            parent = first_row + len(rows) - 1 if rows else NONE
            row = Row(tokens[position], position, sequence_index, parent)
            if position + 1 == len(tokens):
                forced, rank, self.sequence.mask = self.listener.steer()
                row = row._replace(output=True, forced=forced, forced_rank=rank)
            elif position >= self._next_output:
                row = row._replace(output=True, forced=tokens[position + 1])
            rows.append(row)
        return rows

    def advance(self, count: int, picks: list[Pick]) -> bool:
        """Takes the outcome of `count` rows. Returns whether there is more to do."""
        self.computed += count
        for pick in picks:
            if pick.token == NONE:
                raise EngineError("the model's logits are not finite: its weights may be damaged")
            self._next_output += 1
            if self._next_output < self.sequence.prompt_length:
                self.listener.take_prompt_score(pick)
                continue
            now = time.perf_counter()
            self._first_token = self._first_token or now
            self.sequence.tokens.append(pick.token)
            if not self.listener.take(pick):
                prefill = self._first_token - (self._started or now)
                self.listener.finish(Timings(prefill, now - self._first_token))
                return False
        return True
