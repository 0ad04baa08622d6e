"""Continuous batching. Each step is scheduled as a batch, run, and used to update its requests.

A GPU idles from the end of one step until the next is submitted. So while the same requests go on
decoding, only what depends on the new tokens comes in between, and all else follows the submission.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVarTuple

from lucebox.engine import PendingStep, Program
from lucebox.engine.batch import SampledTokens
from lucebox.errors import LuceboxError
from lucebox.runtime.admission import Admission
from lucebox.runtime.batch import Batch, DecodeBatch, PrefillBatch
from lucebox.runtime.cache.disk_cache import DiskCache
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.fair_share import FairShare
from lucebox.runtime.image_feed import ImageFeed
from lucebox.runtime.prefill_budget import PrefillBudget
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.runtime.stats import PhaseStats, SchedulerStats

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")


class _StepInFlight(NamedTuple):
    """The figures are noted here because the batch may hold the next step once they are needed."""

    batch: Batch
    pending: PendingStep
    submitted_at: float
    row_count: int
    computed_before: int  # the tokens that its requests had computed


class Scheduler:
    """Only the engine's thread calls it. Other threads may read `stats`.

    An error ends the smallest thing that it concerns: one request, or else the step's requests.
    """

    def __init__(
        self,
        program: Program,
        kv_cache: KVCacheManager,
        disk_cache: DiskCache | None,
        speculator: Speculator | None,
        chunk: int,
        image_feed: ImageFeed | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.disk_cache = disk_cache
        self.speculator = speculator
        self._program = program
        self._image_feed = image_feed
        self._admission = Admission(kv_cache, disk_cache, speculator, program.limits.outputs)
        self._fair_share = FairShare(program.limits.outputs)
        self._prefill_budget = PrefillBudget(chunk, program.expert_stats.missing_share)
        self._requests: list[Request] = []  # running or waiting, oldest first
        self._undelivered: list[Request] = []  # whose sinks may have tokens coming
        self._in_flight: _StepInFlight | None = None
        self._last_step_end = 0.0
        self._prefill = PhaseStats()
        self._decode = PhaseStats()
        self.publish_stats()

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def is_stepping(self) -> bool:
        """Whether a step is in flight, so that the program takes no other work."""
        return self._in_flight is not None

    @property
    def must_save(self) -> bool:
        """Whether memory is running over, and only saving to the disk can relieve it."""
        return bool(self.disk_cache and self.disk_cache.has_saves and self.kv_cache.is_over_budget)

    def add(self, requests: list[Request]) -> None:
        self._requests += requests
        self.publish_stats()

    def step(self, is_interrupted: Callable[[], bool]) -> bool:
        """Finishes one step, and returns False if there was nothing to do.

        Unless `is_interrupted` says that other work is waiting, it may leave the next in flight.
        """
        if not self._in_flight:
            self._last_step_end = time.perf_counter()
            self.submit(self.schedule())
        step = self._in_flight
        if step:
            self.deliver()  # the last step's tokens become text while the device works
            requests = step.batch.requests
            steady = self._steady_batch(step.batch)
            device_seconds = self._finish(step)
            if steady and not is_interrupted() and self._can_go_on(requests):
                self._write_rows(steady, requests)
                self.submit(steady)
            self._learn(step, device_seconds)
        # Not before the whole batch is through: a commit needs every request's pages.
        has_retired = not self._in_flight and self._retire()
        self.publish_stats()
        if not step:
            self.deliver()
        return bool(step) or has_retired

    def schedule(self) -> Batch:
        """Admits the requests that fit, and chooses the rows of the next step, if there are any."""
        fair_share = self._fair_share
        live = fair_share.in_order([request for request in self._requests if not request.is_over])
        was_running = self._admission.running_count
        running = self._admission.admit(live, fair_share.may_start)
        if len(running) != was_running:
            self.publish_stats()
        if self._image_feed:
            self._image_feed.update(running)
            running = [request for request in running if request.ready_len and not request.error]
        if not running:
            return PrefillBatch(self._program)
        if self.speculator:
            self.speculator.load_weights()
        shares = self._prefill_budget.divide(fair_share.select(running))
        if not all(request.is_decoding for request in shares):
            return self._prefill_batch(shares)
        batch = DecodeBatch(self._program, list(shares))
        self._write_rows(batch, batch.requests)
        return batch

    def submit(self, batch: Batch) -> None:
        if not batch.entries:
            return
        began = time.perf_counter()
        try:
            pending = self._program.submit(batch.rows, batch.sequences, 0, batch.inputs)
        except Exception as error:
            batch.fail(error)
        else:
            computed = _computed_tokens(batch)
            self._in_flight = _StepInFlight(batch, pending, began, len(batch.rows), computed)

    def update(self, batch: Batch, outputs: SampledTokens) -> None:
        """Advances the batch's requests by what was sampled for them."""
        for entry in batch.entries:
            _work_for(entry.request, batch.apply, entry, outputs)
        if not batch.is_decode:
            self.deliver()  # a first token should not wait for a draft model to catch up
            # Only now: caching may swap a request's pages or run a draft model's pass, and a
            # commit or a resample needs the step as it was.
            for entry in batch.entries:
                self._cache_prefix(entry.request)

    def deliver(self) -> None:
        """Hands each sink the tokens that its request has produced."""
        for request in self._undelivered:
            _work_for(request, request.deliver_tokens)
        self._undelivered.clear()

    def abort_all(self, error: Exception) -> None:
        """Fails every request. What they have computed stays in the prefix cache."""
        if self._in_flight:
            self._finish(self._in_flight)
            self._retire()  # If the step has failed, what it wrote must not be cached.
        self.deliver()
        for request in self._requests:
            request.fail(error)
            _deliver_error(request)
        for request in self._requests:
            self._release(request)
        self._requests.clear()
        self.publish_stats()

    def publish_stats(self) -> None:
        running = self._admission.running_count
        self.stats = SchedulerStats(
            running=running,
            waiting=len(self._requests) - running,
            preemptions=self._admission.preemptions,
            prefill=self._prefill,
            decode=self._decode,
            kv_cache=self.kv_cache.stats(),
            disk_cache=self.disk_cache.stats() if self.disk_cache else None,
            experts=self._program.expert_stats,
        )

    def _write_rows(self, batch: DecodeBatch, requests: list[Request]) -> None:
        if self.speculator:
            self.speculator.draft(requests, self._fair_share.may_draft)
        batch.rows.clear()
        for entry in batch.entries:
            _work_for(entry.request, batch.write_rows, entry)

    def _prefill_batch(self, shares: dict[Request, int]) -> PrefillBatch:
        """Beside a prefill, a draft would only take the place of a row that is sure to count."""
        batch = PrefillBatch(self._program)
        for index, (request, share) in enumerate(shares.items()):
            later_requests = len(shares) - index - 1  # each is sure of one output row
            spare_outputs = self._program.limits.outputs - batch.rows.output_count - later_requests
            _work_for(request, batch.add, request, share, max(1, spare_outputs))
        return batch

    def _finish(self, step: _StepInFlight) -> float | None:
        """Waits, and updates the requests. Returns the step's seconds, or None if it failed."""
        self._in_flight = None
        self._undelivered += step.batch.requests
        step.batch.prepare()
        try:
            outputs = step.pending.wait_in_place()
        except Exception as error:
            step.batch.fail(error)
            return None
        seconds = time.perf_counter() - step.submitted_at
        self.update(step.batch, outputs)
        return seconds

    def _steady_batch(self, batch: Batch) -> DecodeBatch | None:
        """Returns the batch if `schedule` would choose just its requests again, given pages."""
        if not isinstance(batch, DecodeBatch) or self.must_save:
            return None
        decoding = batch.requests
        if len(decoding) < len(self._requests) or not self._fair_share.is_even(decoding):
            return None
        if any(request.bypasses_cache for request in decoding):
            return None  # Its retry may evict what others are running on.
        return batch

    def _can_go_on(self, requests: list[Request]) -> bool:
        """Returns whether none has ended. If so, it also gives each a place for its new token."""
        for request in requests:
            if request.is_over:
                return False
        for request in requests:
            if not self.kv_cache.extend(request.sequence, request.computed_len + 1):
                return False
        return True

    def _learn(self, step: _StepInFlight, device_seconds: float | None) -> None:
        """Takes note of what a step has cost."""
        now = time.perf_counter()
        seconds = now - self._last_step_end
        self._last_step_end = now
        batch = step.batch
        self._count(batch, _computed_tokens(batch) - step.computed_before, seconds)
        self._fair_share.learn(batch.requests, seconds, batch.is_decode)
        if device_seconds is None:
            return
        if not batch.is_decode:
            self._prefill_budget.learn(step.row_count - len(batch.entries), device_seconds)
        elif self.speculator:
            self.speculator.learn(step.row_count, device_seconds)

    def _cache_prefix(self, request: Request) -> None:
        if request.error or request.computed_len > request.sequence.prompt_length:
            return
        try:
            self._admission.cache_prefix(request)
        except Exception as error:
            request.fail(error)

    def _retire(self) -> bool:
        """Releases the requests that are over, and returns whether there were any."""
        self._admission.settle_retries()
        if not any(request.is_over for request in self._requests):
            return False
        self.deliver()
        # The failed go first, so that no other request is cached on top of their pages. This
        # clears the error of one that is to be tried again.
        if failed := [request for request in self._requests if request.error]:
            self._admission.discard(failed)
        for error in {request.error for request in self._requests if request.error}:
            _log_failure(error)
        for request in [request for request in self._requests if request.is_over]:
            self._requests.remove(request)
            if request.error:
                _deliver_error(request)
            else:
                self._release(request)
        return True

    def _release(self, request: Request) -> None:
        try:
            self._admission.release(request)
        except Exception as error:  # its pages are back, and only their reuse is lost
            _log_failure(error)
        if self.speculator:
            self.speculator.remember(request)

    def _count(self, batch: Batch, tokens: int, seconds: float) -> None:
        if batch.is_decode:
            self._decode = PhaseStats(self._decode.tokens + tokens, self._decode.seconds + seconds)
        else:
            self._prefill = PhaseStats(
                self._prefill.tokens + tokens, self._prefill.seconds + seconds
            )


def _computed_tokens(batch: Batch) -> int:
    return sum(entry.request.computed_len for entry in batch.entries)


def _work_for(request: Request, work: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
    """Charges the time to the request's group, and fails only this request on an error."""
    began = time.perf_counter()
    try:
        work(*arguments)
    except Exception as error:
        request.fail(error)
    request.group.host_seconds += time.perf_counter() - began


def _deliver_error(request: Request) -> None:
    try:
        request.deliver_error()
    except Exception as error:
        _log_failure(error)


def _log_failure(error: Exception) -> None:
    """Only an error that was not foreseen gets a traceback."""
    is_foreseen = isinstance(error, LuceboxError)
    log.error("generation failed: %s", error, exc_info=None if is_foreseen else error)
