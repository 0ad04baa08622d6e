"""What a design takes in memory, known before any of it is loaded."""

from dataclasses import dataclass
from typing import Self

from lucebox.engine import PAGE_TOKENS, Graph, KvTypes
from lucebox.engine.native import lib
from lucebox.models import Design

PROCESS_BYTES = 110_000_000  # Python and its libraries
SLACK_BYTES = 1 << 20  # for each cache, whose last huge page is half used
TOKEN_BYTES = 900  # of the tokenizer, for each token of the vocabulary


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Footprint:
    fixed: int
    page: int
    slot: int  # states and windows, which each sequence has once

    @classmethod
    def of(cls, design: Design, types: KvTypes, rows: int, context: int) -> Self:
        graph = design.graph
        rings = sum(
            cache.token_bytes(types) * min(pages_for(cache.window + rows) + 1, pages_for(context))
            for cache in graph.caches
            if cache.window
        )
        return cls(
            fixed=PROCESS_BYTES
            + TOKEN_BYTES * design.config.vocab_size
            + _working(graph, rows)
            + SLACK_BYTES * len(graph.caches),
            page=PAGE_TOKENS * sum(c.token_bytes(types) for c in graph.caches if not c.window),
            slot=PAGE_TOKENS * rings + sum(4 * s.rows * s.columns for s in graph.states),
        )

    def sequence(self, tokens: int) -> int:
        return pages_for(tokens) * self.page + self.slot


def _working(graph: Graph, rows: int) -> int:
    """Buffers, and the scratch memory of the op that needs most. Few rows have logits."""
    buffers = {index: value for value, index in graph.assign_buffers().items()}.values()
    scratch = 0.0
    for op in graph.ops:
        if op.kind == lib.LB_EXPERTS:
            inner, visits = graph.tensors[op.weights[2]].columns, op.inputs[1].width // 2
            scratch = max(scratch, visits * (1.25 * op.inputs[0].width + 5.25 * inner))
        elif op.weights and op.inputs:
            scratch = max(scratch, 1.25 * op.inputs[0].width)
    return int(rows * scratch) + sum(4 * v.width * (1 if v.selected else rows) for v in buffers)
