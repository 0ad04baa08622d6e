"""The limits that size a program, and the memory that they make it take."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from lucebox.engine.native import lib
from lucebox.engine.ops import KvTypes


@dataclass(frozen=True)
class Limits:
    rows: int  # in a step
    outputs: int  # output rows in a step
    context: int  # positions in a sequence
    pages: int
    slots: int = 1  # state slots
    kv_types: KvTypes = field(default_factory=KvTypes)
    # Bytes of a GPU for offloaded experts. It takes at least one layer's, and at most all.
    expert_cache: int = 0
    # The least rows that flow through a split's stages together. With 0, a step stays whole.
    micro_batch: int = 128


class CacheUnit(IntEnum):
    PAGE = lib.LB_PAGE
    SLOT = lib.LB_SLOT


class ProgramMemory(NamedTuple):
    """A program's bytes, apart from its weights. None depends on how many pages or slots it has.

    A GPU takes all of them at once. A CPU takes memory only as it is written, so there they are a
    ceiling, which steps reach only at the limits.
    """

    working: int  # buffers, scratch memory and the room for draft rows
    page: int  # one page of every KV cache that has no sliding window
    slot: int  # one state slot: every recurrent state and sliding window of a sequence
    expert_cache: int = 0
    hand_over: int = 0  # of the host's memory, for what a stage sends; it is not in the total

    def total(self, limits: Limits) -> int:
        sequences = limits.pages * self.page + limits.slots * self.slot
        return self.working + self.expert_cache + sequences


class ExpertStats(NamedTuple):
    """A step needs an expert once in each layer. A large prefill adds only to the bytes."""

    experts: int = 0  # that are offloaded
    capacity: int = 0  # of those, that the expert cache has room for
    hits: int = 0
    misses: int = 0
    fetched_bytes: int = 0

    @property
    def missing_share(self) -> float:
        """This is the share of the offloaded experts that the cache has no room for."""
        return 1 - self.capacity / self.experts if self.experts else 0.0
