"""Lets slow work say what it is doing, on stderr and to whoever is waiting for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from lucebox.console import progress_bar

Advance = Callable[[int], None]  # reports that this many more units of a task are done


@dataclass
class Progress:
    stage: str  # one word, for programs
    message: str  # for people; /health shows it to anyone, so it holds no local path or secret
    done: int | None = None
    total: int | None = None

    def __str__(self) -> str:
        if self.done is None or not self.total:
            return self.message
        return f"{self.message}: {100 * self.done // self.total}%"


class Cancelled(BaseException):
    """This unwinds work that is no longer wanted. It passes through `except Exception`."""


class Tracker:
    """A tracker lets other threads watch and cancel one piece of work, such as a model's load."""

    def __init__(self) -> None:
        self.current: Progress | None = None  # the innermost task
        self._is_cancelled = False

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Follows the tasks that start in this context, and so not those of unrelated threads."""
        token = _tracker.set(self)
        try:
            yield
        finally:
            _tracker.reset(token)

    def cancel(self) -> None:
        """Makes the work raise `Cancelled` when it next reports progress."""
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise Cancelled


_tracker: ContextVar[Tracker] = ContextVar("tracker")


@contextmanager
def task(
    stage: str, message: str, total: int | None = None, *, done: int = 0, quiet: bool = False
) -> Iterator[Advance]:
    """Announces the work in its block, and yields a function that any thread may advance it with.

    A quiet task prints nothing, and inside another task it counts as a part of that one.
    """
    tracker = _tracker.get(Tracker())
    tracker.raise_if_cancelled()
    progress = Progress(stage, message, done=None if total is None else done, total=total)
    lock = threading.Lock()

    def advance(amount: int) -> None:
        tracker.raise_if_cancelled()
        with lock:
            if progress.done is not None:
                progress.done += amount
        if advance_bar:
            advance_bar(amount)

    outer = tracker.current
    with ExitStack() as stack:
        advance_bar = None if quiet else stack.enter_context(progress_bar(message, total, done))
        tracker.current = outer if quiet and outer else progress
        try:
            yield advance
        finally:
            tracker.current = outer
