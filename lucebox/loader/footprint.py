"""Finds the memory that a model will take, before any of it is loaded.

The engine reports its own share by a dry run. The constants here are what it cannot know.
"""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from lucebox import machine
from lucebox.checkpoint.tokenizer import TOKENIZER_BYTES_PER_TOKEN
from lucebox.engine import (
    GRAPH_BYTES,
    PAGE_TOKENS,
    Limits,
    MetaDevice,
    ProgramMemory,
    Tensor,
    pages_for,
    program_memory,
    weights_memory,
)
from lucebox.models import ModelGraph
from lucebox.settings import Settings

PROCESS_BYTES = 110_000_000  # Python and its libraries, as tests/slow/test_memory.py checks
# The system and the GPU's driver hand out memory in 2 MiB pages, so each KV cache wastes half of
# one on average.
CACHE_SLACK_BYTES = 1 << 20
GPU_KERNEL_BYTES = 64_000_000  # for the kernels' code
GPU_DRIVER_BYTES = GPU_KERNEL_BYTES + GRAPH_BYTES  # The driver holds both.

# Working memory grows almost in a straight line with the context, so a dry run at either end gives
# it for any length. The far end is fixed, so that a context which a refusal suggests does fit.
LONG_CONTEXT = 1 << 18


@dataclass(frozen=True)
class Footprint:
    """These are the bytes that a model takes on its device."""

    weights: int
    fixed: int  # all else that does not grow with the sequences
    scratch: int  # attention's working memory, for each page of the context length
    page: int
    slot: int  # the recurrent states and sliding windows, which each sequence has once

    @classmethod
    def of(
        cls,
        model_graph: ModelGraph,
        tensors: list[Tensor],
        limits: Limits,
        settings: Settings,
        on_gpu: bool,
    ) -> Self:
        """Returns the footprint for contexts up to `limits.context`, whatever the pages and slots.

        `tensors` are in the types to be loaded.
        """
        if on_gpu:
            device = MetaDevice("cuda")
            overhead = GPU_DRIVER_BYTES
        else:
            threads = settings.threads or machine.usable_cores()
            device = MetaDevice("cpu", threads, settings.kernels)
            overhead = PROCESS_BYTES + TOKENIZER_BYTES_PER_TOKEN * model_graph.config.vocab_size
            # A CPU takes memory only as it is written, and most steps have few output rows.
            limits = replace(limits, outputs=1)
        overhead += CACHE_SLACK_BYTES * len(model_graph.graph.caches)

        def dry_run(context: int) -> ProgramMemory:
            return program_memory(
                device, model_graph.graph, tensors, replace(limits, context=context)
            )

        with closing(device):
            weights = weights_memory(device, tensors)
            short = dry_run(1)
            long = dry_run(LONG_CONTEXT)
            # A slot depends on the context only where that can be shorter than a sliding window.
            slot = long.slot if long.slot == short.slot else dry_run(limits.context).slot
        scratch = math.ceil((long.working - short.working) / pages_for(LONG_CONTEXT))
        return cls(weights, overhead + short.working, scratch, long.page, slot)

    def sequence(self, tokens: int) -> int:
        """Returns the cache that one sequence of this length takes."""
        return pages_for(tokens) * self.page + self.slot

    def pages_in(self, size: int) -> int:
        return size // max(1, self.page)  # a model may have only sliding windows, and no pages

    def context_in(self, size: int) -> int:
        """Returns the longest context whose pages and scratch memory fit in `size` bytes."""
        return size // max(1, self.page + self.scratch) * PAGE_TOKENS


def weight_bytes(tensors: list[Tensor]) -> int:
    """Returns the size of the tensors as a file would store them, with no device's padding."""
    return sum(tensor.nbytes for tensor in tensors)
