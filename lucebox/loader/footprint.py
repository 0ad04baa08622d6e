"""What a design takes in memory, known before any of it is loaded."""

import math
from dataclasses import dataclass
from typing import Self

from lucebox.checkpoint.tokenizer import TOKENIZER_BYTES_PER_TOKEN
from lucebox.engine import MAX_DRAFTS, PAGE_TOKENS, Graph, KvTypes, Tensor, pages_for
from lucebox.engine.native import lib
from lucebox.models import ModelGraph

PROCESS_BYTES = 110_000_000  # Python and its libraries
SLACK_BYTES = 1 << 20  # for each cache, whose last huge page is half used
GPU_SPARE_BYTES = 200_000_000  # for kernels and graphs


@dataclass(frozen=True)
class Footprint:
    fixed: int
    page: int
    slot: int  # states and windows, which each sequence has once

    @classmethod
    def of(
        cls, model_graph: ModelGraph, types: KvTypes, rows: int, context: int, on_gpu: bool
    ) -> Self:
        graph = model_graph.graph
        rings = sum(
            cache.token_bytes(types) * min(pages_for(cache.window + rows) + 1, pages_for(context))
            for cache in graph.caches
            if cache.window
        )
        process = PROCESS_BYTES + TOKENIZER_BYTES_PER_TOKEN * model_graph.config.vocab_size
        fixed = _on_gpu(graph, rows, context) if on_gpu else process + _working(graph, rows)
        return cls(
            fixed=fixed + SLACK_BYTES * len(graph.caches),
            page=PAGE_TOKENS * sum(c.token_bytes(types) for c in graph.caches if not c.window),
            slot=PAGE_TOKENS * rings + sum(4 * s.rows * s.columns for s in graph.states),
        )

    def sequence(self, tokens: int) -> int:
        return pages_for(tokens) * self.page + self.slot

    def pages_in(self, room: int) -> int:
        return room // max(1, self.page)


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


def _on_gpu(graph: Graph, rows: int, context: int) -> int:
    """There, all that is reserved counts, whether it is written or not."""
    buffers = {index: value for value, index in graph.assign_buffers().items()}.values()
    floats = sum(v.width * (MAX_DRAFTS if v.selected else rows) for v in buffers)
    spans = min(context / 256, 32 * max(2, math.log2(context / 4096)))
    scratch = 0.0
    for op in graph.ops:
        if op.kind in (lib.LB_STORE_KV, lib.LB_CONV, lib.LB_GATED_DELTA_NET):
            floats += MAX_DRAFTS * sum(value.width for value in op.inputs)
        elif op.kind == lib.LB_ATTENTION:
            scratch = max(scratch, op.inputs[0].width * (max(32 * spans, 1.3 * rows) + rows))
        elif op.kind == lib.LB_EXPERTS:
            each = 3 * graph.tensors[op.weights[2]].columns + op.outputs[0].width
            scratch = max(scratch, rows * op.inputs[1].width // 2 * each)
        elif op.kind in (lib.LB_GLU, lib.LB_SAMPLE):
            scratch = max(scratch, op.operands[-1].width * (3 * rows if op.weights else MAX_DRAFTS))
    return GPU_SPARE_BYTES + int(4 * (floats + scratch + MAX_DRAFTS * context))


def weight_bytes(tensors: list[Tensor], on_gpu: bool = False) -> int:
    """A GPU pads a matrix's rows to whole tiles."""
    return sum(
        t.rows * t.type.row_bytes(-(-t.columns // 256) * 256) if on_gpu else t.nbytes
        for t in tensors
    )
