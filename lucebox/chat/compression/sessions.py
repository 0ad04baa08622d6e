"""Adapts compression from turn to turn, for the requests that share a `session_id`."""

import hashlib
import threading
from typing import NamedTuple, Self

from cachetools import LRUCache

MAX_SESSIONS = 1024

INITIAL_RATIO = 0.1
MIN_RATIO = 0.025
MAX_RATIO = 0.2
RATIO_STEP = 0.005
RATIO_DIGITS = 3  # Rounding keeps the steps from gathering float error.

LAST_TURN_WEIGHT = 0.3  # This is the last turn's weight in the average acceptance rate.
# The keep ratio moves one step for each of these bounds that the acceptance rate is beyond.
KEEP_MORE_BELOW = (0.70, 0.75)
KEEP_LESS_ABOVE = (0.85, 0.90)


class TurnOutcome(NamedTuple):
    """Describes the reply to a compressed prompt."""

    drafted_tokens: int = 0
    accepted_tokens: int = 0
    has_failed: bool = False


class Session(NamedTuple):
    keep_ratio: float = INITIAL_RATIO
    acceptance_rate: float | None = None  # This is a moving average over the turns.
    skips_next_turn: bool = False  # The turn after a failed one is not compressed.

    def after_turn(self, outcome: TurnOutcome) -> Self:
        """A model that still accepts its drafts is taken to have had enough of the prompt."""
        if outcome.has_failed:
            return self._replace(skips_next_turn=True)
        if not outcome.drafted_tokens:
            return self
        rate = outcome.accepted_tokens / outcome.drafted_tokens
        if self.acceptance_rate is not None:
            rate = (1 - LAST_TURN_WEIGHT) * self.acceptance_rate + LAST_TURN_WEIGHT * rate
        steps_up = sum(1 for bound in KEEP_MORE_BELOW if rate < bound)
        steps_down = sum(1 for bound in KEEP_LESS_ABOVE if rate > bound)
        ratio = round(self.keep_ratio + RATIO_STEP * (steps_up - steps_down), RATIO_DIGITS)
        return self._replace(keep_ratio=min(max(ratio, MIN_RATIO), MAX_RATIO), acceptance_rate=rate)


class SessionStore:
    """Holds the most recently used sessions. Several threads may call it at once."""

    def __init__(self) -> None:
        self._sessions: LRUCache[bytes, Session] = LRUCache(MAX_SESSIONS)
        self._lock = threading.Lock()

    def begin_turn(self, session_id: str) -> Session:
        """Returns the session as this turn finds it, and clears `skips_next_turn` for the next."""
        key = _key_of(session_id)
        with self._lock:
            session = self._sessions.get(key, Session())
            self._sessions[key] = session._replace(skips_next_turn=False)
        return session

    def end_turn(self, session_id: str, outcome: TurnOutcome) -> None:
        key = _key_of(session_id)
        with self._lock:
            self._sessions[key] = self._sessions.get(key, Session()).after_turn(outcome)


def _key_of(session_id: str) -> bytes:
    """Returns a hash, because a client may send an id of any length."""
    return hashlib.sha256(session_id.encode()).digest()
