"""Continuous batching. Each step is scheduled as a batch, run, and used to update its requests."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lucebox.engine import Program, SampledToken
from lucebox.errors import LuceboxError
from lucebox.runtime.admission import Admission
from lucebox.runtime.batch import Batch, BatchEntry
from lucebox.runtime.cache.disk_cache import DiskCache
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.fair_share import FairShare
from lucebox.runtime.prefill_budget import PrefillBudget
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.runtime.stats import PhaseStats, SchedulerStats

log = logging.getLogger(__name__)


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
    ) -> None:
        self.kv_cache = kv_cache
        self.disk_cache = disk_cache
        self.speculator = speculator
        self._program = program
        self._admission = Admission(kv_cache, disk_cache, speculator, program.limits.outputs)
        self._fair_share = FairShare(program.limits.outputs)
        self._prefill_budget = PrefillBudget(chunk)
        self._requests: list[Request] = []  # running or waiting, oldest first
        self._undelivered: list[Request] = []  # whose sinks may have tokens coming
        self._prefill = PhaseStats()
        self._decode = PhaseStats()
        self.publish_stats()

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def add(self, requests: list[Request]) -> None:
        self._requests += requests
        self.publish_stats()

    def step(self) -> bool:
        """Runs one step, and returns False if there was nothing to do."""
        began = time.perf_counter()
        batch = self.schedule()
        if batch:
            outputs = self.run(batch)
            computed = self.update(batch, outputs)
            seconds = time.perf_counter() - began
            self._count(batch, computed, seconds)
            stepped = [entry.request for entry in batch.entries]
            self._fair_share.learn(stepped, seconds, batch.is_decode)
        # Not before the whole batch is through: a commit needs every request's pages.
        has_retired = self._retire()
        self.publish_stats()
        if not batch:
            self.deliver()
        return bool(batch) or has_retired

    def schedule(self) -> Batch | None:
        """Admits the requests that fit, and chooses the rows of the next step."""
        fair_share = self._fair_share
        live = fair_share.in_order([request for request in self._requests if not request.is_over])
        was_running = self._admission.running_count
        running = self._admission.admit(live, fair_share.may_start)
        if len(running) != was_running:
            self.publish_stats()
        if not running:
            return None

        shares = self._prefill_budget.divide(fair_share.select(running))
        batch = Batch(self._program, is_decode=all(request.is_decoding for request in shares))
        if self.speculator:
            self.speculator.load_weights()
            # Beside a prefill, a draft would only take the place of a row that is sure to count.
            if batch.is_decode:
                self.speculator.draft(list(shares), fair_share.may_draft)

        for index, (request, share) in enumerate(shares.items()):
            later_requests = len(shares) - index - 1  # each is sure of one output row
            spare_outputs = self._program.limits.outputs - batch.output_count - later_requests
            with _work_for(request):
                batch.add(request, share, max(1, spare_outputs))
        return batch if batch.entries else None

    def run(self, batch: Batch) -> list[SampledToken] | None:
        """Returns a token for each output row, or None if the step failed."""
        began = time.perf_counter()
        try:
            pending = self._program.submit(batch.rows, batch.sequences)
            self.deliver()  # the last step's tokens become text while the device works
            outputs = pending.wait()
        except Exception as error:
            for entry in batch.entries:
                entry.request.fail(error)
            return None

        seconds = time.perf_counter() - began
        if not batch.is_decode:
            self._prefill_budget.learn(len(batch.rows) - len(batch.entries), seconds)
        elif self.speculator:
            self.speculator.costs.learn(len(batch.rows), seconds)
        return outputs

    def update(self, batch: Batch, outputs: list[SampledToken] | None) -> int:
        """Advances the batch's requests, and returns the tokens that they have computed."""
        if outputs is None:
            return 0
        computed = sum(self._advance(batch, entry, outputs) for entry in batch.entries)
        if not batch.is_decode:
            self.deliver()  # a first token should not wait for a draft model to catch up
            # Only now: caching may swap a request's pages or run a draft model's pass, and a
            # commit or a resample needs the step as it was.
            for entry in batch.entries:
                self._cache_prefix(entry.request)
        return computed

    def deliver(self) -> None:
        """Hands each sink the tokens that its request has produced."""
        for request in self._undelivered:
            with _work_for(request):
                request.deliver_tokens()
        self._undelivered.clear()

    def abort_all(self, error: Exception) -> None:
        """Fails every request. What they have computed stays in the prefix cache."""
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
        )

    def _advance(self, batch: Batch, entry: BatchEntry, outputs: list[SampledToken]) -> int:
        request = entry.request
        draft_tree = request.draft_tree
        known_tokens = len(request.sequence.tokens)
        computed_before = request.computed_len
        self._undelivered.append(request)
        with _work_for(request):
            batch.apply(entry, outputs)
            if self.speculator and draft_tree:
                self.speculator.learn(draft_tree, request.sequence.tokens[known_tokens:].tolist())
        return request.computed_len - computed_before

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
            sequence = request.sequence
            self.speculator.ngram.add_reply(sequence.tokens[sequence.prompt_length :])

    def _count(self, batch: Batch, tokens: int, seconds: float) -> None:
        if batch.is_decode:
            self._decode = PhaseStats(self._decode.tokens + tokens, self._decode.seconds + seconds)
        else:
            self._prefill = PhaseStats(
                self._prefill.tokens + tokens, self._prefill.seconds + seconds
            )


@contextmanager
def _work_for(request: Request) -> Iterator[None]:
    """Charges the time to the request's group, and fails only this request on an error."""
    began = time.perf_counter()
    try:
        yield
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
