"""Work that other threads need done on the engine's, because a device runs one step at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from lucebox.errors import RequestError

TURN_SECONDS = 0.1  # of chores between two steps of the jobs, rounded up to a whole slice

T = TypeVar("T")


class EngineTasks:
    """A chore is a generator that yields after each slice. They run one after the other."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._waiting: deque[tuple[Generator[None, None, Any], Future[Any]]] = deque()
        self._is_closed = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def run(self, slices: Generator[None, None, T]) -> T:
        """Waits for the result."""
        outcome: Future[T] = Future()
        with self._changed:
            self._waiting.append((slices, outcome))
            if self._is_closed:
                self.close()
            self._changed.notify()
        return outcome.result()

    def call(self, function: Callable[[], T]) -> T:
        def slices() -> Generator[None, None, T]:
            yield
            return function()

        return self.run(slices())

    def work(self) -> None:
        deadline = time.monotonic() + TURN_SECONDS
        while self._waiting and time.monotonic() < deadline:
            slices, outcome = self._waiting[0]
            try:
                next(slices)
            except StopIteration as end:
                outcome.set_result(end.value)
            except Exception as error:
                outcome.set_exception(error)
            if outcome.done():
                self._waiting.popleft()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            while self._waiting:
                _, outcome = self._waiting.popleft()
                outcome.set_exception(RequestError("the server is stopping", status=503))
