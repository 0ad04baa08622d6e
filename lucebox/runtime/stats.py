"""The immutable figures that the engine's thread publishes for other threads to read."""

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
        return self.running_pages / self.total_pages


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
