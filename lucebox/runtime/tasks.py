"""Work that other threads need done on the engine's, because a device runs one step at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from lucebox.errors import RequestError

T = TypeVar("T")


def stopping_error() -> RequestError:
    return RequestError("the server is stopping", status=503)


def _never() -> bool:
    return False


class _Task(NamedTuple):
    slices: Generator[None, None, Any]
    outcome: Future[Any]
    is_cancelled: Callable[[], bool] = _never


@dataclass
class _Chore:
    function: Callable[[], None]
    interval: float
    elapsed: float = 0.0


class EngineTasks:
    """A task is a generator that yields after each slice of its work. Tasks run in turn.

    While there are both tasks and steps to run, each kind gets half of the time.
    """

    def __init__(self, wakeup: threading.Event) -> None:
        self._wakeup = wakeup
        self._lock = threading.Lock()
        self._queue: deque[_Task] = deque()
        self._chores: list[_Chore] = []
        self._is_closed = False
        self._credit = 0.0  # the seconds that steps have had more than tasks

    def __bool__(self) -> bool:
        return bool(self._queue)

    def run(self, slices: Generator[None, None, T], is_cancelled: Callable[[], bool] = _never) -> T:
        """Queues a task, and waits for its result. The engine's own thread must not call this.

        `is_cancelled` is asked before each slice, and ends the task with a CancelledError.
        """
        outcome: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                raise stopping_error()
            self._queue.append(_Task(slices, outcome, is_cancelled))
        self._wakeup.set()
        return outcome.result()

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function as a task of one slice."""
        return self.run(_one_slice(function))

    def repeat(self, function: Callable[[], None], step_seconds: float) -> None:
        """Queues a function after each so many seconds of steps, and so never while idle."""
        self._chores.append(_Chore(function, step_seconds))

    def earn(self, step_seconds: float) -> bool:
        """Credits tasks with the time of a step, and returns whether their turn has come."""
        for chore in self._chores:
            chore.elapsed += step_seconds
            if chore.elapsed >= chore.interval:
                chore.elapsed = 0.0
                self._queue.append(_Task(_one_slice(chore.function), Future()))
        self._credit += step_seconds
        if not self._queue:
            self._credit = min(self._credit, 0.0)
        return self._credit > 0

    def work(self) -> None:
        """Runs one slice, and more for as long as tasks are owed time."""
        self._credit = max(self._credit, 0.0)
        while self._queue and self._credit >= 0:
            began = time.perf_counter()
            self._run_slice(self._queue[0])
            self._credit -= time.perf_counter() - began

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        while self._queue:
            self._queue.popleft().outcome.set_exception(stopping_error())

    def _run_slice(self, task: _Task) -> None:
        try:
            if task.is_cancelled():
                raise CancelledError
            next(task.slices)
        except StopIteration as end:
            self._queue.popleft()
            task.outcome.set_result(end.value)
        except Exception as error:
            self._queue.popleft()
            task.outcome.set_exception(error)


def _one_slice(function: Callable[[], T]) -> Generator[None, None, T]:
    yield from ()
    return function()
