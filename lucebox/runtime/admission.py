"""Which jobs run: gives them memory, resumes them from the cache, and keeps what they compute."""

from collections.abc import Callable

from lucebox.engine import PAGE_TOKENS
from lucebox.runtime.cache.disk_cache import DiskCache
from lucebox.runtime.cache.manager import CacheHandle, KVCacheManager
from lucebox.runtime.cache.radix_tree import common_length
from lucebox.runtime.request import Request

MOST_OVERTAKES = 16  # of a job that waits for memory, before younger ones wait too
MOST_REFUSALS = 16  # in a step, so that a long queue does not slow the jobs that run
TURN_REACH = 32  # tokens, within which the header of a turn ends


class Admission:
    def __init__(
        self,
        memory: KVCacheManager,
        archive: DiskCache | None,
        marks: frozenset[int],
        settle: Callable[[Request], None],
    ) -> None:
        """`marks` are tokens that frame turns. `settle` completes a job's memory for reuse."""
        self._memory = memory
        self._archive = archive
        self._marks = marks
        self._settle = settle
        self._leases: dict[Request, CacheHandle] = {}
        self.preemptions = 0

    @property
    def count(self) -> int:
        return len(self._leases)

    def admit(self, jobs: list[Request]) -> list[Request]:
        """Finds memory for as many jobs as it can, the oldest first."""
        running, index = [job for job in jobs if job in self._leases], 0
        while index < len(running):
            sequence = running[index].sequence
            if self._memory.cover(sequence, len(sequence.tokens)):
                index += 1
            else:
                # The youngest goes on later, from what the cache still has, to the same bits.
                self.release(running.pop())
                self.preemptions += 1
        refused: list[Request] = []
        for job in (job for job in jobs if job not in self._leases):
            if (
                len(running) == self._memory.program.limits.outputs
                or len(refused) == MOST_REFUSALS
                or (refused and refused[0].overtaken >= MOST_OVERTAKES)
            ):
                break
            tokens = job.sequence.tokens[: job.next_output].tobytes()
            if self._memory.budget and self._can_follow(tokens, running):
                continue
            if not self._seat(job, tokens):
                refused.append(job)
                continue
            running.append(job)
            for older in refused:
                older.overtaken += 1
        return running

    def offer(self, job: Request) -> None:
        """After a step of its prompt, so that other jobs can use that at once."""
        if self._memory.budget and job.exact is None:
            self._settle(job)
            keep = self._memory.keep if job.computed in job.stops else self._memory.share
            keep(self._leases[job], job.computed)

    def release(self, job: Request, *, is_sound: bool = True) -> None:
        if not (lease := self._leases.pop(job, None)):
            return
        length = (job.computed if job.exact is None else min(job.exact, job.computed)) * is_sound
        try:
            if length and self._memory.budget:
                self._settle(job)
        finally:
            last = self._memory.close(lease, length, has_state=length == job.computed)
        if last and self._archive:
            self._archive.remember(last)
        else:
            self._memory.trim()

    def _seat(self, job: Request, tokens: bytes) -> bool:
        memory, sequence = self._memory, job.sequence
        if self._archive:
            path, _, resumed, _ = memory.lookup(tokens)
            if memory.has_room(sequence, path[: resumed // PAGE_TOKENS]):
                self._archive.recall(tokens)
        if not (lease := memory.open(sequence, job.next_output)):
            return False
        self._leases[job] = lease
        job.resume_at(lease.resumed)
        if memory.slots and memory.budget:
            # Where its next turn will part from it, and where it parts from an earlier prompt.
            job.stops = {self._turn_before(job, sequence.prompt_length - 1)}
            if lease.known > lease.resumed + PAGE_TOKENS:
                job.stops.add(self._turn_before(job, lease.known))
        return True

    def _can_follow(self, tokens: bytes, running: list[Request]) -> bool:
        """Whether another job is computing many of these tokens, and so is worth waiting for."""
        for leader in (job for job in running if job.computed < job.sequence.prompt_length):
            shared = common_length(tokens, leader.sequence.tokens.tobytes())
            if shared > leader.computed and shared >= self._memory.lookup(tokens)[2] + PAGE_TOKENS:
                if self._memory.slots:
                    leader.stops.add(shared)
                return True
        return False

    def _turn_before(self, job: Request, position: int) -> int:
        """Text after a turn's mark may be rendered or tokenised otherwise the next time."""
        near = range(position, max(0, position - TURN_REACH), -1)
        return next((p for p in near if job.sequence.tokens[p - 1] in self._marks), position)
