"""One generation, and the listener that steers it and takes its tokens."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lucebox.engine import NONE, Row, SampledToken, Sequence
from lucebox.errors import EngineError
from lucebox.runtime.speculation.draft_tree import DraftNode

WINDOW_MARGIN = 256  # beyond a compressed prompt, so that --fa-window hides none of what was kept


class TokenConstraint(NamedTuple):
    """What the next token must obey."""

    forced: int = NONE
    forced_rank: int = 0  # if above 0, force only a token that is among this many best
    mask: bytes | None = None


class Compression(NamedTuple):
    kept_tokens: int
    prompt_tokens: int
    seconds: float


@dataclass
class RequestStats:
    """What a generation took."""

    prefill_seconds: float = 0.0  # from the first step to the first token
    decode_seconds: float = 0.0  # from there to the last token
    cached_tokens: int = 0
    drafted_tokens: int = 0  # that were verified
    accepted_tokens: int = 0
    compression: Compression | None = None


class Listener(Protocol):
    """Called on the engine's thread, so that it decides before the next token."""

    def steer(self) -> TokenConstraint: ...

    def foresee(self) -> list[int]:
        """Tokens that it is likely to force next."""

    def take_prompt_score(self, pick: SampledToken) -> None: ...

    def take(self, pick: SampledToken) -> bool:
        """Returns whether to go on."""

    def finish(self, work: RequestStats) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Request:
    def __init__(self, sequence: Sequence, listener: Listener, score_prompt: bool = False) -> None:
        self.sequence = sequence
        self.listener = listener
        self.cancelled = False  # set from any thread
        self.done = self.failed = False
        self.computed = 0  # positions that are in its pages and slot
        self.drafted = 0  # the same for a drafter that has a pass of its own to make
        self.exact: int | None = None  # positions computed before a lossy window was first used
        self.uncut_window = 0
        self.overtaken = 0  # by younger jobs, while it waited for memory
        self.stops: set[int] = set()  # positions at which to end a step, for a snapshot
        self.guesses: DraftNode | None = None
        self.to_verify: list[DraftNode] = []
        self.stats = RequestStats()
        # The first position whose pick has not been heard. Those before it may be computed again
        # after a preemption, but silently.
        self.next_output = 0 if score_prompt else sequence.prompt_length - 1
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def pending(self) -> int:
        return len(self.sequence.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 and self.computed >= self.sequence.prompt_length

    def assign(self, sequence: Sequence, listener: Listener, compression: Compression) -> None:
        """For a job that was made while its prompt was still to be compressed."""
        self.sequence, self.listener = sequence, listener
        self.next_output = sequence.prompt_length - 1
        self.uncut_window = sequence.prompt_length + WINDOW_MARGIN
        self.stats.compression = compression

    def resume_at(self, position: int) -> None:
        self.computed = self.drafted = position
        if self._started is None:
            self.stats.cached_tokens = position

    def rows(self, count: int, outputs: int, sequence_index: int, first_row: int) -> list[Row]:
        """The next rows to compute: up to `count`, with up to `outputs` picks, and the guesses."""
        self._started = self._started or time.perf_counter()
        tokens, rows = self.sequence.tokens, list[Row]()
        stops = (stop for stop in self.stops if stop > self.computed)
        for position in range(
            self.computed, min(self.computed + count, self.next_output + outputs, *stops)
        ):
            parent = first_row + len(rows) - 1 if rows else NONE
            row = Row(tokens[position], position, sequence_index, parent)
            if position + 1 == len(tokens):
                forced, rank, self.sequence.mask = self.listener.steer()
                row = row._replace(output=True, forced=forced, forced_rank=rank)
            elif position >= self.next_output:
                row = row._replace(output=True, forced=tokens[position + 1])
            rows.append(row)
        for guess in self.to_verify:
            guess.row = first_row + len(rows)
            parent = (guess.parent and guess.parent.row) or first_row
            rows.append(
                Row(guess.token, self.computed + guess.depth, sequence_index, parent, True, True)
            )
        if self.sequence.window and self.exact is None:
            self.exact = self.computed
        return rows

    def advance(
        self,
        count: int,
        picks: list[SampledToken],
        resample: Callable[[int, TokenConstraint], SampledToken],
    ) -> int | None:
        """Takes the outcome of its rows. Returns the last guess's row that proved right."""
        plain, unsteered = (
            len(picks) - len(self.to_verify),
            TokenConstraint(mask=self.sequence.mask),
        )
        verified = dict(zip(self.to_verify, picks[plain:], strict=True))
        self.computed += count - len(verified)
        self.stats.drafted_tokens += len(verified)
        for pick in picks[:plain]:
            self._take(pick)

        guess, last = self.guesses, None
        while guess and not self.done:
            guess = guess.children.get(self.sequence.tokens[-1])
            if not guess or guess.row is None:
                break
            # The listener has only now heard the tokens that decide how it steers this one.
            steering, last = self.listener.steer(), guess.row
            self.computed += 1
            self.stats.accepted_tokens += 1
            self._take(verified[guess] if steering == unsteered else resample(last, steering))
        self.guesses, self.to_verify, self.sequence.window = None, [], 0
        return last

    def _take(self, pick: SampledToken) -> None:
        if pick.token == NONE:
            raise EngineError("the model's logits are not finite: its weights may be damaged")
        self.next_output += 1
        if self.next_output < self.sequence.prompt_length:
            self.listener.take_prompt_score(pick)
            return
        now = time.perf_counter()
        self._first_token = self._first_token or now
        self.sequence.tokens.append(pick.token)
        if not self.listener.take(pick):
            self.done = True
            self.stats.prefill_seconds = self._first_token - (self._started or now)
            self.stats.decode_seconds = now - self._first_token
            self.listener.finish(self.stats)
