"""What is learnt about a conversation that names itself: how much to keep, and when to stop."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Self

MAX_SESSIONS = 1024
LEAST_RATIO, MOST_RATIO = 0.025, 0.2


class Session(NamedTuple):
    ratio: float = 0.1
    acceptance: float | None = None  # a moving average
    is_reprieved: bool = False  # its next turn is not compressed

    def after_turn(self, drafted: int, accepted: int, has_failed: bool) -> Self:
        """A model that still agrees with its drafts is taken to have had enough to go on."""
        if has_failed or not drafted:
            return self._replace(is_reprieved=has_failed or self.is_reprieved)
        mean = accepted / drafted
        if self.acceptance is not None:
            mean = 0.7 * self.acceptance + 0.3 * mean
        steps = (mean < 0.70) + (mean < 0.75) - (mean > 0.85) - (mean > 0.90)
        ratio = min(max(round(self.ratio + 0.005 * steps, 3), LEAST_RATIO), MOST_RATIO)
        return self._replace(ratio=ratio, acceptance=mean)


class Sessions:
    """The most recently used ones."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, Session] = OrderedDict()
        self._lock = threading.Lock()

    def begin_turn(self, name: str) -> Session:
        """Uses up a reprieve."""
        return self._change(name, lambda session: session._replace(is_reprieved=False))

    def end_turn(self, name: str, drafted: int, accepted: int, has_failed: bool) -> None:
        self._change(name, lambda session: session.after_turn(drafted, accepted, has_failed))

    def _change(self, name: str, change: Callable[[Session], Session]) -> Session:
        """Returns it as it was."""
        key = hashlib.sha256(name.encode()).digest()  # a name can be of any length
        with self._lock:
            before = self._known.pop(key, Session())
            self._known[key] = change(before)
            if len(self._known) > MAX_SESSIONS:
                self._known.popitem(last=False)
        return before
