"""The thread that owns a pooling model's device, and lets its requests take turns."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress

import numpy as np

from lucebox.background import in_background
from lucebox.errors import EngineError, RequestError
from lucebox.models.pooling.head import Floats
from lucebox.runtime.engine_thread import MAX_REQUESTS
from lucebox.runtime.pooling_steps import Piece, PoolingInput, PoolingRequest, PoolingSteps
from lucebox.runtime.stats import KVCacheStats, PhaseStats, SchedulerStats
from lucebox.runtime.tasks import stopping_error

MAX_QUEUED_INPUTS = 1 << 15  # These bound the memory of the results, which are sent at the end.


class PoolingThread:
    """A request that has had a step goes last, so a short one never waits for a long one's end."""

    def __init__(
        self, steps: PoolingSteps, total_pages: int, require_healthy: Callable[[], None]
    ) -> None:
        self._steps = steps
        self._total_pages = total_pages
        self._require_healthy = require_healthy
        self._changed = threading.Condition()  # guards the next four
        self._requests: deque[PoolingRequest] = deque()
        self._running: list[Piece] = []
        self._totals = PhaseStats()
        self._is_closing = False
        self.stopped = in_background(self._run, "engine")  # holds the error, if one ended it

    @property
    def stats(self) -> SchedulerStats:
        with self._changed:
            running = len({piece.request for piece in self._running})
            pages = sum(len(piece.pages) for piece in self._running)
            kv_cache = KVCacheStats(
                running_pages=pages,
                cached_pages=0,
                free_pages=self._total_pages - pages,
                prefix_pages=0,
                prefix_capacity=0,
                prefix_budget=0,
                prefix_hits=0,
            )
            return SchedulerStats(
                running=running,
                waiting=len(self._requests) - running,
                preemptions=0,
                prefill=self._totals,
                decode=PhaseStats(),
                kv_cache=kv_cache,
                disk_cache=None,
            )

    def submit(self, inputs: list[PoolingInput]) -> Future[Floats]:
        """Returns the future of a row for each input. Cancelling it stops the work."""
        request = PoolingRequest(inputs)
        with self._changed:
            if self._is_closing:
                raise stopping_error()
            queued = sum(len(other.inputs) for other in self._requests)
            # A single input is let in beside any batches, as it is mostly a query.
            is_full = len(inputs) > 1 and queued + len(inputs) > MAX_QUEUED_INPUTS
            if is_full or len(self._requests) >= MAX_REQUESTS:
                raise RequestError(f"{queued} inputs are queued already", status=503)
            self._requests.append(request)
            self._changed.notify()
        return request.results

    def close(self) -> None:
        """Fails the requests in flight with a 503."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        wait([self.stopped])

    def _run(self) -> None:
        try:
            while pieces := self._next_step():
                self._step(pieces)
                self._require_healthy()
                del pieces  # Or an idle thread would keep the last request.
        finally:
            self._abort_all()

    def _next_step(self) -> list[Piece]:
        """Waits for work, and returns none once it is time to stop."""
        with self._changed:
            while not self._is_closing:
                self._requests = deque(each for each in self._requests if not each.results.done())
                if self._requests:
                    self._running = self._steps.schedule(self._requests)
                    return self._running
                self._changed.wait()
            return []

    def _step(self, pieces: list[Piece]) -> None:
        requests = list(dict.fromkeys(piece.request for piece in pieces))
        began = time.perf_counter()
        failure = None
        try:
            for _ in self._steps.run(pieces):
                if self._is_closing or all(request.results.done() for request in requests):
                    break
        except Exception as error:  # A step's fault costs only the requests in it.
            failure = error
        with self._changed:
            self._running = []
            self._totals = PhaseStats(
                self._totals.tokens + sum(len(piece.positions) for piece in pieces),
                self._totals.seconds + time.perf_counter() - began,
            )
            for request in requests:
                self._requests.remove(request)
                if failure or len(request.finished) == len(request.inputs):
                    _finish(request, failure)
                else:
                    self._requests.append(request)

    def _abort_all(self) -> None:
        with self._changed:
            self._is_closing = True
            self._running = []
            while self._requests:
                _finish(self._requests.popleft(), stopping_error())


def _finish(request: PoolingRequest, failure: Exception | None) -> None:
    with suppress(InvalidStateError):  # Its client has left.
        if failure:
            request.results.set_exception(failure)
        elif np.isfinite(results := np.stack(request.finished)).all():
            request.results.set_result(results)
        else:
            message = "the model's output is not finite: its weights may be damaged"
            request.results.set_exception(EngineError(message))
