"""Shares CPU and memory among the threads that prepare requests, and stops abandoned work.

A thread cannot be preempted or killed, so work whose length a client chooses calls `cooperate`
every few milliseconds. On any other thread that does nothing.
"""

import gc
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from lucebox.errors import RequestError

FREE_SECONDS = 0.01  # Work that takes less CPU time than this never waits for other work.
SLICE_SECONDS = 0.01
QUIET_SECONDS = 0.03  # This is the longest pause before a slice, so no job starves.
MAX_CPU_SECONDS = 60
FREE_BYTES = 8 << 20  # Only one job at a time may claim more.
MAX_CLAIMED_BYTES = 160 << 20

T = TypeVar("T")


class _Interrupted(BaseException):
    """This is no `Exception`, so that it passes every handler between `cooperate` and `Job.run`."""


class Lane:
    """One long job runs at a time: the one that has had the least of the lane."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: Job | None = None
        self._waiting: list[Job] = []
        self._memory_holder: Job | None = None
        self._newcomer: Job | None = None
        self._quiet_until = 0.0

    def make_way_for(self, job: "Job") -> None:
        """Slows the long jobs for a moment, so that a short request has the cores to itself."""
        self._newcomer = job
        self._quiet_until = time.monotonic() + QUIET_SECONDS

    def enter(self, job: "Job") -> None:
        """Waits for the job's next slice, or until it is cancelled."""
        with self._changed:
            self._waiting.append(job)
            self.leave(job)
            self._changed.wait_for(lambda: job.is_cancelled or self._is_next(job))
            self._waiting.remove(job)
            if job.is_cancelled:
                return
            self._running = job
        if job is not self._newcomer and (pause := self._quiet_until - time.monotonic()) > 0:
            time.sleep(pause)

    def leave(self, job: "Job") -> None:
        with self._changed:
            if self._running is job:
                self._running = None
            self._changed.notify_all()

    def hold_memory(self, job: "Job") -> None:
        """Waits until no other job holds much memory, or until this one is cancelled."""
        with self._changed:
            self._changed.wait_for(lambda: job.is_cancelled or not self._memory_holder)
            if not job.is_cancelled:
                self._memory_holder = job
                gc.disable()  # Each pass over so many objects would hold the GIL for 0.3 s.

    def finish(self, job: "Job") -> None:
        with self._changed:
            if self._memory_holder is job:
                self._memory_holder = None
                gc.enable()
            self.leave(job)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _is_next(self, job: "Job") -> bool:
        return not self._running and job is min(self._waiting, key=lambda job: job.cpu_seconds)


class Job:
    """The preparation of one request, on one thread."""

    def __init__(self, lane: Lane, *, is_long: bool = False) -> None:
        """A job that is not known to be long starts beside the lane, and joins it if it lasts."""
        self.is_cancelled = False
        self.cpu_seconds = 0.0
        self._lane = lane
        self._is_long = is_long
        self._claimed_bytes = 0
        self._cpu_start = 0.0
        self._slice_end = 0.0

    def run(self, work: Callable[[], T]) -> T:
        self._cpu_start = time.thread_time()
        token = _current_job.set(self)
        try:
            self.cooperate()
            return work()
        except _Interrupted as interruption:
            raise RequestError(str(interruption), status=413) from None
        finally:
            _current_job.reset(token)
            self._lane.finish(self)

    def cancel(self) -> None:
        """Any thread may call this."""
        self.is_cancelled = True
        self._lane.wake()

    def cooperate(self) -> None:
        if time.monotonic() >= self._slice_end:
            self.cpu_seconds = time.thread_time() - self._cpu_start
            if self.cpu_seconds > MAX_CPU_SECONDS:
                raise _Interrupted(f"the request takes over {MAX_CPU_SECONDS} s of CPU to prepare")
            if self._is_long or self.cpu_seconds > FREE_SECONDS:
                self._lane.enter(self)
            self._slice_end = time.monotonic() + SLICE_SECONDS
        self._raise_if_cancelled()

    def stand_aside(self) -> None:
        self._lane.leave(self)
        self._slice_end = 0.0
        self._raise_if_cancelled()

    def claim_memory(self, size: int) -> None:
        self._claimed_bytes += size
        if self._claimed_bytes > MAX_CLAIMED_BYTES:
            raise _Interrupted(f"the request unpacks to more than {MAX_CLAIMED_BYTES >> 20} MiB")
        if self._claimed_bytes > FREE_BYTES >= self._claimed_bytes - size:
            self.stand_aside()
            self._lane.hold_memory(self)
        self.cooperate()

    def _raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _Interrupted("the request was cancelled")


_current_job: ContextVar[Job | None] = ContextVar("job", default=None)


def cooperate() -> None:
    """May wait while other requests are prepared, so hold no lock. Raises if the job must stop."""
    if job := _current_job.get():
        job.cooperate()


def claim_memory(size: int) -> None:
    """Call this before unpacking what the body's size does not show. It may wait, or raise."""
    if job := _current_job.get():
        job.claim_memory(size)


def stand_aside() -> None:
    """Call this before each wait for another thread or process. Raises if the job must stop."""
    if job := _current_job.get():
        job.stand_aside()
