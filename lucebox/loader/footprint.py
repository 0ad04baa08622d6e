"""Finds the memory that a model will take, before any of it is loaded.

The engine reports its own share by a dry run. The constants here are what it cannot know.
"""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from typing import Self

from lucebox import machine
from lucebox.checkpoint.tokenizer import TOKENIZER_BYTES_PER_TOKEN
from lucebox.engine import (
    GRAPH_BYTES,
    PAGE_TOKENS,
    Graph,
    Limits,
    MetaDevice,
    ProgramMemory,
    Tensor,
    Weights,
    pages_for,
    program_memory,
)
from lucebox.loader.hardware import CPU
from lucebox.settings import Settings

PROCESS_BYTES = 90_000_000  # Python and its libraries, as tests/slow/test_memory.py checks
# The system and the GPU's driver hand out memory in 2 MiB pages, so each KV cache wastes half of
# one on average.
CACHE_SLACK_BYTES = 1 << 20
GPU_KERNEL_BYTES = 64_000_000  # for the kernels' code
GPU_DRIVER_BYTES = GPU_KERNEL_BYTES + GRAPH_BYTES  # The driver holds both.

# Working memory grows almost in a straight line with the context, so a dry run at either end gives
# it for any length. The far end is fixed, so that a context which a refusal suggests does fit.
LONG_CONTEXT = 1 << 18
# Here it lies furthest above that line. The margin of a whole model's pool covers that, but each
# part of a split has the same excess and a smaller pool.
BOWED_CONTEXT = 1 << 16
ALL_EXPERTS = 1 << 60  # The engine cuts an expert cache to what there is to hold.


@dataclass(frozen=True)
class Footprint:
    """These are the bytes that a model, or a part of one, takes on its device."""

    weights: int
    fixed: int  # all else that does not grow with the sequences
    scratch: int  # attention's working memory, for each page of the context length
    page: int
    slot: int  # the recurrent states and sliding windows, which each sequence has once
    offloaded: int = 0  # the experts that lie in RAM, and are not among `weights`
    least_cache: int = 0  # an expert cache with one layer of each shape
    most_cache: int = 0  # an expert cache with all of them

    @classmethod
    def of(
        cls,
        graph: Graph,
        tensors: list[Tensor],
        limits: Limits,
        device: MetaDevice,
        overhead: int,
        *,
        is_split: bool,
    ) -> Self:
        """Returns the footprint for contexts up to `limits.context`, whatever the pages and slots.

        `tensors` are in the types to be loaded. `overhead` is what the engine cannot know of.
        """
        if device.backend == "cpu":
            # A CPU takes memory only as it is written, and most steps have few output rows.
            limits = replace(limits, outputs=1)

        def dry_run(context: int, expert_cache: int = 0) -> ProgramMemory:
            changed = replace(limits, context=context, expert_cache=expert_cache)
            return program_memory(device, graph, tensors, changed)

        short = dry_run(1)
        long = dry_run(LONG_CONTEXT, ALL_EXPERTS)
        # A slot depends on the context only where that can be shorter than a sliding window.
        slot = long.slot if long.slot == short.slot else dry_run(limits.context).slot
        scratch = math.ceil((long.working - short.working) / pages_for(LONG_CONTEXT))
        if is_split:
            on_line = short.working + pages_for(BOWED_CONTEXT) * scratch
            overhead += max(0, dry_run(BOWED_CONTEXT).working - on_line)
        with closing(Weights(device, tensors)) as weights:
            return cls(
                weights=weights.nbytes,
                fixed=overhead + CACHE_SLACK_BYTES * len(graph.caches) + short.working,
                scratch=scratch,
                page=long.page,
                slot=slot,
                offloaded=weights.offloaded_bytes,
                least_cache=short.expert_cache,
                most_cache=long.expert_cache,
            )

    @classmethod
    def total(cls, footprints: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, footprints), strict=True)))

    @property
    def prefetch_cache(self) -> int:
        """With two layers in the expert cache, a prefill fetches one while it computes another."""
        return min(2 * self.least_cache, self.most_cache)

    def pool_for(self, context: int, slots: int) -> int:
        """Returns the pages and scratch memory of one context, and these state slots."""
        return pages_for(context) * (self.page + self.scratch) + slots * self.slot

    def sequence(self, tokens: int) -> int:
        """Returns the cache that one sequence of this length takes."""
        return pages_for(tokens) * self.page + self.slot

    def kv_cache(self, limits: Limits) -> int:
        """Returns the bytes of all pages and state slots."""
        return limits.pages * self.page + limits.slots * self.slot

    def pages_in(self, size: int) -> int:
        return size // max(1, self.page)  # a model may have only sliding windows, and no pages

    def context_in(self, size: int) -> int:
        """Returns the longest context whose pages and scratch memory fit in `size` bytes."""
        return size // max(1, self.page + self.scratch) * PAGE_TOKENS


def meta_device(name: str, settings: Settings) -> MetaDevice:
    if name == CPU:
        return MetaDevice("cpu", settings.threads or machine.usable_cores(), settings.kernels)
    return MetaDevice("cuda")


def overhead_on(name: str, vocab_size: int) -> int:
    if name == CPU:
        return PROCESS_BYTES + TOKENIZER_BYTES_PER_TOKEN * vocab_size
    return GPU_DRIVER_BYTES


def weight_bytes(tensors: list[Tensor]) -> int:
    """Returns the size of the tensors as a file would store them, with no device's padding."""
    return sum(tensor.nbytes for tensor in tensors)
