"""Builds the compression scorer: a model's first layers, rewritten to output their attention.

The graph is made from the ops of the model's own pass, so any family with full attention will do.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from lucebox.checkpoint import Checkpoint
from lucebox.engine import NONE, Graph, Value
from lucebox.engine.native import lib
from lucebox.engine.ops import Op
from lucebox.models.architectures import network_for

MIN_CONTEXT = 64
MAX_CONTEXT = 8192  # A longer prompt is scored in windows, which bounds the memory.


class ScorerGraph(NamedTuple):
    """The graph has one pass. An output row gets its salience for each of `context` positions.

    Salience is the largest attention weight that any head of any scored layer gives a position.
    """

    checkpoint: Checkpoint
    graph: Graph
    context: int
    layers: int
    vocab_size: int


def build_scorer_graph(
    checkpoint: Checkpoint, exit_layers: int, score_layers: int, sparse_alpha: float
) -> ScorerGraph:
    """Runs the first `exit_layers`, and scores the last `score_layers` that have full attention.

    Attention skips the blocks whose estimated weight is below `sparse_alpha` of the best block's.
    """
    network = network_for(checkpoint)
    source = network.graph
    layer_ends: list[int] = []
    network.logits(network.backbone(lambda *_: layer_ends.append(len(source.ops))))
    network.refuse_unused_tensors()

    if not any(_is_full_attention(source, op) for op in source.ops):
        raise checkpoint.error("it has no layer of full attention to score with")
    layers = min(exit_layers, len(layer_ends))
    ops = source.ops[: layer_ends[layers - 1]]
    attentions = [op for op in ops if _is_full_attention(source, op)]
    if not attentions:
        raise checkpoint.error(
            f"its first {layers} layers have no full attention to score with: "
            "raise --prefill-exit-layers"
        )
    context = min(network.config.max_position_embeddings, MAX_CONTEXT)
    if context < MIN_CONTEXT:
        raise checkpoint.error(f"a context of {context} tokens is too short to score with")

    rewriter = _Rewriter(source, attentions[-score_layers:], context, sparse_alpha)
    return ScorerGraph(checkpoint, rewriter.rewrite(), context, layers, network.config.vocab_size)


class _Rewriter:
    """Copies a model's ops up to the last scored attention, and adds those that give salience."""

    def __init__(self, source: Graph, scored: list[Op], context: int, sparse_alpha: float) -> None:
        self._source = source
        self._scored = scored
        self._context = context
        self._sparse_alpha = sparse_alpha
        self._graph = Graph()
        # Nothing reads the result of the last scored attention, so it is not computed.
        self._ops = source.ops[: source.ops.index(scored[-1])]

        # Only a KV cache that is read takes memory. This maps its old index to its new one.
        self._caches = {NONE: NONE}
        for cache in sorted({op.cache for op in self._ops if op.kind == lib.LB_ATTENTION}):
            self._caches[cache] = self._graph.kv_cache(source.caches[cache])
        last_state = max(op.state for op in self._ops)
        self._graph.states = source.states[: last_state + 1]

        self._keys_of_cache = {
            op.cache: op.inputs[0] for op in self._ops if op.kind == lib.LB_STORE_KV
        }
        # These hold the scored layers' queries and keys as they were before RoPE.
        self._saved_queries: dict[Value, Value] = {}
        self._saved_key_caches: dict[Value, int] = {}

    def rewrite(self) -> Graph:
        salience = None
        for op in self._ops:
            self._save_queries_and_keys(op)
            if op in self._scored:
                salience = self._add_salience(op, salience)
            if op.cache in self._caches:
                self._copy(op)
        last = self._scored[-1]
        self._save_queries_and_keys(last)
        self._graph.output(self._add_salience(last, salience))
        return self._graph

    def _save_queries_and_keys(self, op: Op) -> None:
        """Saves them before RoPE rotates them in place, as its decay would bury early facts.

        In a layer without RoPE they are saved at their first use with the KV cache.
        """
        if op.kind != lib.LB_ROPE and op.cache == NONE:
            return
        for value in op.operands:
            for attention in self._scored:
                queries = attention.inputs[0]
                keys = self._keys_of_cache[attention.cache]
                if value is queries and queries not in self._saved_queries:
                    self._saved_queries[queries] = self._graph.select(queries)
                if value is keys and keys not in self._saved_key_caches:
                    spec = self._source.caches[attention.cache]
                    cache = self._graph.kv_cache(spec)
                    # Salience reads no values, so the keys stand in for them.
                    self._graph.store_kv(cache, keys, None if spec.latent_dim else keys)
                    self._saved_key_caches[keys] = cache

    def _add_salience(self, attention: Op, earlier: Value | None) -> Value:
        cache = self._saved_key_caches[self._keys_of_cache[attention.cache]]
        queries = self._saved_queries[attention.inputs[0]]
        return self._graph.salience(cache, queries, attention.scalar, self._context, earlier)

    def _copy(self, op: Op) -> None:
        graph = self._graph
        for name in op.weights:
            graph.tensors[name] = self._source.tensors[name]
        op = replace(op, cache=self._caches[op.cache])
        if self._sparse_alpha and _is_full_attention(graph, op):
            # A weight is exp(scale * q.k), so a share of the best weight is a margin in q.k.
            margin = -math.log(self._sparse_alpha) / op.scalar
            mask = graph.rank_blocks(op.cache, op.inputs[0], margin, self._context)
            op = replace(op, inputs=(*op.inputs, mask))
        graph.ops.append(op)


def _is_full_attention(graph: Graph, op: Op) -> bool:
    return op.kind == lib.LB_ATTENTION and not graph.caches[op.cache].window
