"""Continuous batching: every step gives each decoding job a row and shares out the prefill."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from lucebox.engine import Program, Row
from lucebox.errors import EngineError, LuceboxError, RequestError
from lucebox.runtime.job import Job
from lucebox.runtime.pages import PagePool

MAX_JOBS = 512  # running or waiting
PREFILL_SECONDS = 0.4  # of a step that others are streaming from
FIRST_PREFILL_ROWS = 64  # in such a step, until the rate is known

log = logging.getLogger(__name__)


class Scheduler:
    """Owns the program and a thread that steps it. The thread sleeps while there is no job."""

    def __init__(self, program: Program, chunk: int) -> None:
        self._program = program
        self._chunk = chunk
        self._shared_chunk = min(chunk, FIRST_PREFILL_ROWS)
        self.pages = PagePool(program.limits.pages)
        self._jobs: list[Job] = []  # oldest first; those that hold pages are running
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, jobs: list[Job]) -> None:
        with self._changed:
            if not self.alive:
                raise EngineError("the engine has stopped")
            if len(self._jobs) + len(jobs) > MAX_JOBS:
                raise RequestError(f"{len(self._jobs)} generations are queued already", status=503)
            self._jobs += jobs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        try:
            while jobs := self._wait_for_jobs():
                for job in jobs:
                    if job.cancelled:
                        self._retire(job)
                if running := self._admit([job for job in jobs if not job.cancelled]):
                    self._step(running)
        finally:
            for job in list(self._jobs):
                self._fail(job, RequestError("the server is stopping", status=503))

    def _wait_for_jobs(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
            return [] if self._closing else list(self._jobs)

    def _admit(self, jobs: list[Job]) -> list[Job]:
        """Finds pages for as many jobs as it can, the oldest first."""
        running = [job for job in jobs if job.sequence.pages]
        index = 0
        while index < len(running):
            if self.pages.cover(running[index].sequence):
                index += 1
            else:
                # The youngest starts over later. It will compute the same bits.
                youngest = running.pop()
                self.pages.release(youngest.sequence)
                youngest.computed = 0
        for job in jobs:
            has_seat = len(running) < self._program.limits.outputs
            if has_seat and not job.sequence.pages and self.pages.cover(job.sequence):
                running.append(job)
        return running

    def _shares(self, running: list[Job]) -> dict[Job, int]:
        """Rows for each job. Short prompts go first, but the oldest never stands still."""
        shares = {job: 1 for job in running if job.pending == 1}
        prompts = [job for job in running if job not in shares]
        budget = self._shared_chunk if shares else self._chunk
        if prompts:
            shares[prompts[0]] = min(prompts[0].pending, budget // 4)
            budget -= shares[prompts[0]]
        for job in sorted(prompts, key=lambda job: job.pending):
            extra = min(job.pending - shares.get(job, 0), budget)
            shares[job] = shares.get(job, 0) + extra
            budget -= extra
        return {job: count for job, count in shares.items() if count}

    def _step(self, running: list[Job]) -> None:
        shares = self._shares(running)
        spare_outputs = self._program.limits.outputs - len(shares)
        batch: dict[Job, tuple[int, int]] = {}  # rows and outputs
        rows: list[Row] = []
        for job, count in shares.items():
            with self._failing(job):
                own = job.rows(count, 1 + spare_outputs, len(batch), len(rows))
                batch[job] = len(own), sum(row.output for row in own)
                spare_outputs -= max(0, batch[job][1] - 1)
                rows += own
        if not rows:
            return

        with self._failing(*batch):
            began = time.perf_counter()
            picks = iter(self._program.step(rows, [job.sequence for job in batch]))
            self._learn_rate(len(rows) - len(batch), time.perf_counter() - began)
            for job, (count, outputs) in batch.items():
                with self._failing(job):
                    if not job.advance(count, list(islice(picks, outputs))):
                        self._retire(job)

    def _learn_rate(self, prefilled: int, seconds: float) -> None:
        # Fewer rows than this time the reading of the weights, not the arithmetic.
        least = 16
        if prefilled >= least:
            affordable = int(prefilled / seconds * PREFILL_SECONDS)
            self._shared_chunk = min(self._chunk, max(2 * least, affordable))

    @contextmanager
    def _failing(self, *jobs: Job) -> Iterator[None]:
        """An error ends the jobs that it concerns, and no others."""
        try:
            yield
        except Exception as error:
            log.error("generation failed: %s", error, exc_info=not isinstance(error, LuceboxError))
            for job in jobs:
                self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        self._retire(job)
        job.listener.fail(error)

    def _retire(self, job: Job) -> None:
        self.pages.release(job.sequence)
        with self._changed:
            self._jobs.remove(job)
