"""The immutable figures that the engine's thread publishes for other threads to read."""

from operator import add
from typing import NamedTuple

from lucebox.engine import ExpertStats


class KVCacheStats(NamedTuple):
    running_pages: int  # held by running requests
    cached_pages: int  # held by the prefix cache alone
    free_pages: int
    prefix_pages: int  # in the prefix cache, whether or not a request is using them
    prefix_capacity: int  # the pages that its budget allows
    prefix_budget: int  # bytes
    prefix_hits: int

    @property
    def total_pages(self) -> int:
        return self.running_pages + self.cached_pages + self.free_pages

    @property
    def usage(self) -> float:
        """The share of the pages that a new request cannot have. It can evict the cached ones."""
        return self.running_pages / max(1, self.total_pages)


class DiskCacheStats(NamedTuple):
    budget: int  # bytes
    size: int  # bytes
    files: int
    hits: int


class PhaseStats(NamedTuple):
    """The totals of all prefill steps, or of all decode steps."""

    tokens: int = 0
    seconds: float = 0.0


class SchedulerStats(NamedTuple):
    running: int
    waiting: int
    preemptions: int
    prefill: PhaseStats
    decode: PhaseStats
    kv_cache: KVCacheStats
    disk_cache: DiskCacheStats | None
    experts: ExpertStats = ExpertStats()

    def plus(self, other: "SchedulerStats") -> "SchedulerStats":
        """Returns the figures of two models together, which have no one disk cache."""
        return SchedulerStats(
            running=self.running + other.running,
            waiting=self.waiting + other.waiting,
            preemptions=self.preemptions + other.preemptions,
            prefill=PhaseStats(*map(add, self.prefill, other.prefill)),
            decode=PhaseStats(*map(add, self.decode, other.decode)),
            kv_cache=KVCacheStats(*map(add, self.kv_cache, other.kv_cache)),
            disk_cache=None,
            experts=ExpertStats(*map(add, self.experts, other.experts)),
        )

    def counters(self) -> "SchedulerStats":
        """Returns only the figures that never fall, for a model that is gone."""
        return NO_STATS._replace(
            preemptions=self.preemptions,
            prefill=self.prefill,
            decode=self.decode,
            experts=self.experts._replace(experts=0, capacity=0),
        )


NO_STATS = SchedulerStats(0, 0, 0, PhaseStats(), PhaseStats(), KVCacheStats(*[0] * 7), None)
