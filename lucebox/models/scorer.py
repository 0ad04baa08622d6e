"""The compression scorer: a model's first layers, rewritten to say which positions it attends to.

It is made from the ops of the model's own pass, so any architecture with full attention will do.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph, Value
from lucebox.engine.native import lib
from lucebox.engine.ops import Op
from lucebox.models.architectures import network_for

SHORTEST_WINDOW = 64
LONGEST_WINDOW = 8192  # positions; a longer prompt is scored in parts, which bounds the memory


class ScorerGraph(NamedTuple):
    """The graph's last op gives each output row's salience for every position."""

    checkpoint: Checkpoint
    graph: Graph
    context: int
    layers: int


def build_scorer_graph(
    checkpoint: Checkpoint, layers: int, scored: int, alpha: float
) -> ScorerGraph:
    """Runs the first `layers` and scores the last `scored` of those. Attention skips the blocks
    that promise less than `alpha` of the best one's weight."""
    net, ends = network_for(checkpoint), list[int]()
    net.logits(net.backbone(lambda *_: ends.append(len(net.graph.ops))))
    net.refuse_unused_tensors()
    layers, whole = min(layers, len(ends)), net.graph
    ops = whole.ops[: ends[layers - 1]]
    full = [op for op in ops if op.kind == lib.LB_ATTENTION and not whole.caches[op.cache].window]
    if not full:
        raise checkpoint.error(
            f"its first {layers} layers have no full attention to score with: "
            "raise --prefill-exit-layers"
        )
    context = min(net.config.max_position_embeddings, LONGEST_WINDOW)
    if context < SHORTEST_WINDOW:
        raise checkpoint.error(f"a context of {context} tokens is too short to score with")
    graph = _rewritten(whole, ops[: ops.index(full[-1]) + 1], full[-scored:], context, alpha)
    return ScorerGraph(checkpoint, graph, context, layers)


def _rewritten(whole: Graph, ops: list[Op], scored: list[Op], context: int, alpha: float) -> Graph:
    """Queries and keys are taken before RoPE, whose decay with distance buries early facts."""
    graph, salience = Graph(), None
    keys_of = {op.cache: op.inputs[0] for op in ops if op.kind == lib.LB_STORE_KV}
    wanted_keys = {keys_of[op.cache]: whole.caches[op.cache] for op in scored}
    wanted_queries = {op.inputs[0] for op in scored}
    queries, keys = dict[Value, Value](), dict[Value, int]()
    # Only what is read takes memory, and the last attention is never computed.
    read = sorted({op.cache for op in ops[:-1] if op.kind == lib.LB_ATTENTION})
    caches = {old: graph.kv_cache(whole.caches[old]) for old in read}
    graph.states = whole.states[: 1 + max(op.state for op in ops)]

    for op in ops:
        if op.kind == lib.LB_ROPE or op.cache >= 0:
            for value in op.operands:
                if value in wanted_queries and value not in queries:
                    queries[value] = graph.select(value)
                if value in wanted_keys and value not in keys:
                    keys[value] = graph.kv_cache(wanted_keys[value])
                    graph.store_kv(keys[value], value, value)
        if op in scored:
            plain = keys[keys_of[op.cache]], queries[op.inputs[0]]
            salience = graph.salience(*plain, op.scalar, context, salience)
        if op is not ops[-1] and (op.cache < 0 or op.cache in caches):
            graph.tensors |= {name: whole.tensors[name] for name in op.weights}
            own = replace(op, cache=caches.get(op.cache, op.cache))
            graph.ops.append(_sparse(graph, own, context, alpha))
    return graph


def _sparse(graph: Graph, op: Op, context: int, alpha: float) -> Op:
    if op.kind != lib.LB_ATTENTION or graph.caches[op.cache].window or not alpha:
        return op
    mask = graph.rank_blocks(op.cache, op.inputs[0], -math.log(alpha) / op.scalar, context)
    return replace(op, inputs=(*op.inputs, mask))
