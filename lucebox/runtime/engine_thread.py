"""The thread that owns a model's scheduler and device, and all that other threads may ask of it."""

import threading
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from lucebox.errors import EngineError, RequestError
from lucebox.runtime.request import Request
from lucebox.runtime.scheduler import Scheduler
from lucebox.runtime.stats import SchedulerStats
from lucebox.runtime.tasks import EngineTasks, stopping_error
from lucebox.timeshare import stand_aside

MAX_REQUESTS = 512  # running, waiting or reserved
LAST_SAVES_SECONDS = 10  # that the disk cache may take to catch up, when closing


@dataclass(frozen=True, eq=False)
class Reservation:
    """Places in the queue, for requests that are still being prepared. They count as waiting."""

    count: int


class EngineThread:
    """Steps the scheduler, runs engine tasks between steps, and sleeps when there is no work."""

    def __init__(
        self,
        scheduler: Scheduler,
        tasks: EngineTasks,
        wakeup: threading.Event,
        require_healthy: Callable[[], None],
    ) -> None:
        """Whatever brings it work sets `wakeup`. `require_healthy` raises if a device failed."""
        self.tasks = tasks
        self.stopped: Future[None] = Future()  # holds the error, if one ended the thread
        self._scheduler = scheduler
        self._wakeup = wakeup
        self._require_healthy = require_healthy
        self._lock = threading.Lock()  # guards the next three
        self._arrivals: list[Request] = []
        self._reservations: set[Reservation] = set()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return not self.stopped.done()

    @property
    def stats(self) -> SchedulerStats:
        with self._lock:
            return self._stats()

    def submit(self, requests: list[Request], reservation: Reservation | None = None) -> None:
        """Queues the requests, in the places of `reservation` if they have one."""
        with self._lock:
            if reservation:
                self._reservations.discard(reservation)
            self._require_room(len(requests), is_reserved=reservation is not None)
            self._arrivals += requests
        self._wakeup.set()

    def reserve(self, count: int) -> Reservation:
        reservation = Reservation(count)
        with self._lock:
            self._require_room(count, is_reserved=False)
            self._reservations.add(reservation)
        return reservation

    def release(self, reservation: Reservation) -> None:
        """Gives up the places, unless they have been used or given up already."""
        with self._lock:
            self._reservations.discard(reservation)

    def cached_tokens(self, prompt: "array[int]") -> int:
        """Returns how much of a prompt the prefix cache holds. It waits for the step in flight."""
        stand_aside()
        return self.tasks.call(lambda: self._scheduler.kv_cache.match(prompt.tobytes()).cached_len)

    def close(self) -> None:
        """Fails the requests in flight, and returns once the disk cache has caught up."""
        with self._lock:
            self._is_closing = True
        self._wakeup.set()
        self._thread.join()

    def _stats(self) -> SchedulerStats:
        stats = self._scheduler.stats
        reserved = sum(reservation.count for reservation in self._reservations)
        return stats._replace(waiting=stats.waiting + len(self._arrivals) + reserved)

    def _require_room(self, count: int, *, is_reserved: bool) -> None:
        if self.stopped.done() and self.stopped.exception():
            raise EngineError("the engine has stopped")
        if self._is_closing:
            raise stopping_error()
        stats = self._stats()
        queued = stats.running + stats.waiting
        # A group leaves as many places as it takes, so that a few groups cannot fill the queue.
        spare = count if count > 1 and queued and not is_reserved else 0
        if queued + count + spare > MAX_REQUESTS:
            raise RequestError(f"{queued} generations are queued already", status=503)

    def _run(self) -> None:
        try:
            try:
                while self._take_arrivals():
                    if not self._work():
                        self._wakeup.wait()
            finally:
                self._abort_all()
            self._finish_saves()
        except Exception as error:
            self.stopped.set_exception(error)
        else:
            self.stopped.set_result(None)

    def _take_arrivals(self) -> bool:
        """Hands the new requests to the scheduler, and returns whether to go on."""
        self._wakeup.clear()  # first, so that whatever comes from now on is not slept through
        with self._lock:
            if self._arrivals:
                self._scheduler.add(self._arrivals)
                self._arrivals = []
            return not self._is_closing

    def _work(self) -> bool:
        """Runs a step and what goes between steps. Returns False if nothing was ready."""
        scheduler = self._scheduler
        began = time.perf_counter()
        if self.tasks:
            self._wakeup.set()  # An unfinished task interrupts the steps, as a new one does.
        has_stepped = scheduler.step(self._wakeup.is_set)
        is_tasks_turn = self.tasks.earn(time.perf_counter() - began) or not has_stepped
        if scheduler.is_stepping:
            self._require_healthy()
            return True
        has_tasks = bool(self.tasks)
        if has_tasks and is_tasks_turn:
            scheduler.deliver()  # a slice is long, and no stream should wait it out
            self.tasks.work()

        has_saved = False
        is_idle = not has_stepped and not has_tasks
        # Saving takes time from the steps, so it waits for a pause unless memory is running over.
        if scheduler.disk_cache and (is_idle or scheduler.must_save):
            has_saved = scheduler.disk_cache.advance_saves()
            scheduler.publish_stats()
        if scheduler.speculator and not scheduler.has_requests:
            scheduler.speculator.unload_weights()
        self._require_healthy()
        return has_stepped or has_tasks or has_saved

    def _abort_all(self) -> None:
        with self._lock:
            self._is_closing = True
        self._take_arrivals()
        self.tasks.close()
        self._scheduler.abort_all(stopping_error())

    def _finish_saves(self) -> None:
        disk_cache = self._scheduler.disk_cache
        deadline = time.monotonic() + LAST_SAVES_SECONDS
        while disk_cache and disk_cache.has_saves and time.monotonic() < deadline:
            self._wakeup.clear()
            if not disk_cache.advance_saves():
                self._wakeup.wait(deadline - time.monotonic())
        self._scheduler.publish_stats()
