"""Continuous batching: every step gives each decoding job a row and shares out the prefill."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import islice

from lucebox.engine import Row, SampledToken, Sequence
from lucebox.errors import EngineError, LuceboxError, RequestError
from lucebox.loader.identity import identity_of
from lucebox.loader.model import Model
from lucebox.runtime.admission import Admission
from lucebox.runtime.cache.disk_cache import DiskCache
from lucebox.runtime.cache.disk_store import DiskStore
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.request import Request, TokenConstraint
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.runtime.tasks import EngineTasks
from lucebox.settings import Settings

MAX_JOBS = 512  # running or waiting
PREFILL_SECONDS = 0.4  # of a step that others are streaming from
LAST_WRITES_SECONDS = 10  # for the disk cache, when closing
FIRST_PREFILL_ROWS = 32  # in such a step, until the rate is known

log = logging.getLogger(__name__)


class Scheduler:
    """Owns the program and a thread that steps it. The thread sleeps while there is no job."""

    def __init__(self, model: Model, settings: Settings, turn_marks: frozenset[int]) -> None:
        self._program = model.program
        self._require_healthy = model.require_healthy
        self.stopped: Future[None] = Future()  # holds the error, if a device has failed
        self._chunk = settings.chunk
        self._shared_chunk = min(settings.chunk, FIRST_PREFILL_ROWS)
        self.memory = KVCacheManager(model.program, model.plan.prefix_budget)
        self.archive: DiskCache | None = None
        if folder := settings.kv_cache_dir:
            if not self.memory.budget:
                raise LuceboxError("--kv-cache-dir needs a --prefix-cache-budget above 0")
            self.archive = DiskCache(
                self.memory, DiskStore(folder, settings.kv_cache_budget, identity_of(model))
            )
        self.speculator = (
            Speculator(model, self.memory, settings) if settings.speculation == "auto" else None
        )
        self.lazy_weights = (
            model.draft_weights if settings.draft_residency == "request-scoped" else None
        )
        self._seating = Admission(self.memory, self.archive, turn_marks, self._settle)
        # A step that holds any of a prompt counts as prefill.
        self.step_tokens = {"prefill": 0.0, "decode": 0.0}
        self.step_seconds = {"prefill": 0.0, "decode": 0.0}
        self._jobs: list[Request] = []  # oldest first
        self._changed = threading.Condition()
        self.tasks = EngineTasks(self._changed)
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def load(self) -> tuple[int, int]:
        """How many jobs run, and how many wait."""
        running = self._seating.count
        return running, max(0, len(self._jobs) - running)

    @property
    def preemptions(self) -> int:
        return self._seating.preemptions

    def submit(self, jobs: list[Request]) -> None:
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
                with self._failing(*jobs):
                    self._serve(jobs)
                # Not before the step is through: its commits need every job's pages.
                for job in jobs:
                    if job.done or job.cancelled:
                        with self._failing(job):
                            self._retire(job)
                self._require_healthy()
            self._dismiss_all()
            deadline = time.monotonic() + LAST_WRITES_SECONDS
            while self.archive and self.archive.is_behind and time.monotonic() < deadline:
                self.archive.work()
        except Exception as error:
            self._dismiss_all()
            self.stopped.set_exception(error)
        else:
            self.stopped.set_result(None)

    def _dismiss_all(self) -> None:
        self.tasks.close()
        for job in list(self._jobs):
            job.listener.fail(RequestError("the server is stopping", status=503))
            with suppress(EngineError):  # a failed device cannot keep its work
                self._retire(job)

    def _wait_for_jobs(self) -> list[Request]:
        while True:
            if self.tasks:
                self.tasks.work()
                self._require_healthy()
            while not self._is_wanted() and self.archive and self.archive.is_behind:
                self.archive.work()
            if not self._jobs and self.lazy_weights:
                self.lazy_weights.unload()
            with self._changed:
                self._changed.wait_for(self._is_wanted)
                if self._jobs or self._closing:
                    return [] if self._closing else list(self._jobs)

    def _is_wanted(self) -> bool:
        return bool(self._jobs or self.tasks or self._closing)

    def _serve(self, jobs: list[Request]) -> None:
        if self.lazy_weights:
            self.lazy_weights.load()
        if running := self._seating.admit([job for job in jobs if not job.cancelled]):
            with self._counting(running):
                self._step(running)
        if self.archive and self.archive.is_behind and self.memory.is_over_budget:
            self.archive.work()

    def _shares(self, running: list[Request]) -> dict[Request, int]:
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

    def _step(self, running: list[Request]) -> None:
        shares = self._shares(running)
        # Beside a prefill, a guess would only take the place of a row that is sure to count.
        is_decoding = all(job.is_decoding for job in shares)
        if self.speculator and is_decoding:
            try:
                self.speculator.draft(list(shares))
            except Exception:  # guesses are optional
                log.exception("drafting failed, so this step is a plain one")
        spare_outputs = self._program.limits.outputs - len(shares)
        batch: dict[Request, tuple[int, int]] = {}  # rows and outputs
        rows: list[Row] = []
        for job, count in shares.items():
            with self._failing(job):
                own = job.rows(count, 1 + max(0, spare_outputs), len(batch), len(rows))
                batch[job] = len(own), sum(row.output for row in own)
                spare_outputs -= max(0, batch[job][1] - 1)
                rows += own
        if not rows:
            return

        sequences = [job.sequence for job in batch]
        with self._failing(*batch):
            began = time.perf_counter()
            picks = iter(self._program.step(rows, sequences))
            if not is_decoding:
                self._learn_rate(len(rows) - len(batch), time.perf_counter() - began)
            elif self.speculator:
                self.speculator.costs.learn(len(rows), time.perf_counter() - began)
            for job, (count, outputs) in batch.items():
                with self._failing(job):
                    self._advance(job, count, list(islice(picks, outputs)), rows, sequences)
        for job in batch:
            if not job.failed and job.computed <= job.sequence.prompt_length:
                with self._failing(job):
                    self._seating.offer(job)

    def _advance(
        self,
        job: Request,
        count: int,
        picks: list[SampledToken],
        rows: list[Row],
        sequences: list[Sequence],
    ) -> None:
        def resample(row: int, steering: TokenConstraint) -> SampledToken:
            forced, rank, job.sequence.mask = steering
            rows[row] = rows[row]._replace(forced=forced, forced_rank=rank)
            return self._program.resample(rows, sequences, row)

        guesses, length = job.guesses, len(job.sequence.tokens)
        if (last := job.advance(count, picks, resample)) is not None:
            self._program.commit(rows, sequences, last)
        if self.speculator and guesses:
            self.speculator.learn(guesses, job.sequence.tokens[length:].tolist())

    def _settle(self, job: Request) -> None:
        if self.speculator and self.speculator.drafter:
            self.speculator.drafter.follow(job)

    def _learn_rate(self, prefilled: int, seconds: float) -> None:
        # Fewer rows than this time the reading of the weights, not the arithmetic.
        least = 16
        if prefilled >= least:
            affordable = int(prefilled / seconds * PREFILL_SECONDS)
            self._shared_chunk = min(self._chunk, max(least, affordable))

    @contextmanager
    def _counting(self, running: list[Request]) -> Iterator[None]:
        phase = "decode" if all(job.is_decoding for job in running) else "prefill"
        began, before = time.perf_counter(), sum(job.computed for job in running)
        yield
        self.step_tokens[phase] += sum(job.computed for job in running) - before
        self.step_seconds[phase] += time.perf_counter() - began

    @contextmanager
    def _failing(self, *jobs: Request) -> Iterator[None]:
        """An error ends the jobs that it concerns, and no others."""
        try:
            yield
        except Exception as error:
            log.error("generation failed: %s", error, exc_info=not isinstance(error, LuceboxError))
            for job in jobs:
                if not job.done:
                    job.listener.fail(error)
                job.done = job.failed = True

    def _retire(self, job: Request) -> None:
        with self._changed:
            self._jobs.remove(job)
        self._seating.release(job, is_sound=not job.failed)
        if self.speculator:
            self.speculator.lookup.remember(job.sequence.tokens[job.sequence.prompt_length :])
