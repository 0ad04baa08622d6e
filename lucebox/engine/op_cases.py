"""Cuts an op out of a graph as a test case, small enough for the CPU's reference to run at once.

The op keeps its real weights, its columns and its head size, and loses matrix rows and heads. Its
operands are embeddings of random tables, so a row's token chooses its inputs.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lucebox.engine.batch import NONE
from lucebox.engine.graph import Graph
from lucebox.engine.native import lib
from lucebox.engine.ops import Activation, KvCacheSpec, Op, Value
from lucebox.engine.tensor import Tensor

CONTEXT_BLOCKS = 9  # enough for sparse attention to have something to skip
CONTEXT = CONTEXT_BLOCKS * lib.LB_BLOCK_TOKENS
ROWS = 70  # enough for the prefill kernels
ATTENTION_ROWS = 270  # enough for two KV splits
MAX_MATRIX_ROWS = 144
MAX_EXPERTS = 3
EXPERT_OUTPUTS = 32
MAX_LOGITS = 20_000
MAX_CANDIDATE_TOKEN = 16  # keeps the tokens as small as the scores that share their norm
PERIOD = 8  # short enough for a position's scale to change within the rows


class OpCase(NamedTuple):
    graph: Graph
    op: Op  # the last of the graph
    rows: int  # in the sequence that it is run on


def op_signature(graph: Graph, op: Op, tensors: dict[str, Tensor]) -> Hashable:
    """Returns a key that is equal for ops that run the same code on the same shapes."""
    weights = tuple(
        (t.type.name, t.shape, t.is_offloaded) for t in map(tensors.__getitem__, op.weights)
    )
    cache = graph.caches[op.cache] if op.cache != NONE else None
    widths = tuple(value.width for value in op.operands)
    return op.kind, op.flags, int(op.activation), op.head_dim, weights, cache, widths


def case_for(graph: Graph, op: Op, tensors: dict[str, Tensor]) -> OpCase:
    weights = [tensors[name] for name in op.weights]
    if op.kind == lib.LB_EMBED:
        return _embedding_case(op, weights[0])
    if op.kind in (lib.LB_MATMUL, lib.LB_GLU):
        return _matmul_case(op, weights)
    if op.kind == lib.LB_EXPERTS:
        return _experts_case(op, weights)
    if op.kind == lib.LB_HEAD_MATMUL:
        return _head_matmul_case(op, weights[0])
    if op.kind == lib.LB_PAIR_SCORES:
        return _pair_scores_case(op, weights)
    if op.cache != NONE:
        return _attention_case(op, graph.caches[op.cache], weights)
    if op.kind == lib.LB_POSITION_SCALE:
        op = replace(op, period=PERIOD)
    return _full_size_case(graph, op, weights)


class _CaseBuilder:
    def __init__(self, rows: int = ROWS) -> None:
        self.rows = rows
        self.graph = Graph()
        self.rng = np.random.default_rng(0)

    def constant(self, table: ArrayLike) -> Value:
        return self.graph.embed(Tensor.from_array(f"input {len(self.graph.ops)}", table))

    def random(self, width: int, selected: bool = False) -> Value:
        value = self.constant(self.rng.standard_normal((self.rows, width), np.float32))
        return self.graph.select(value) if selected else value

    def finish(
        self, op: Op, inputs: list[Value], outputs: list[Value], weights: list[Tensor]
    ) -> OpCase:
        """The outputs must hold values already, since some ops update theirs in place."""
        op = replace(op, inputs=tuple(inputs), outputs=tuple(outputs))
        self.graph.tensors |= {weight.name: weight for weight in weights}
        self.graph.ops.append(op)
        return OpCase(self.graph, op, self.rows)


def _embedding_case(op: Op, table: Tensor) -> OpCase:
    table = _first_rows(table, MAX_MATRIX_ROWS)
    case = _CaseBuilder(min(ROWS, table.rows))
    return case.finish(op, [], [case.random(table.columns)], [table])


def _matmul_case(op: Op, matrices: list[Tensor]) -> OpCase:
    case = _CaseBuilder()
    matrices = [_first_rows(matrix, MAX_MATRIX_ROWS) for matrix in matrices]
    x = case.random(op.inputs[0].width)
    outputs = [case.random(matrix.rows) for matrix in matrices[: len(op.outputs)]]
    return case.finish(op, [x], outputs, matrices)


def _experts_case(op: Op, weights: list[Tensor]) -> OpCase:
    case = _CaseBuilder()
    gate, up, down, *biases = weights
    inner = down.columns
    experts = min(MAX_EXPERTS, gate.rows // inner)
    matrices = [
        _first_rows(gate, experts * inner),
        _first_rows(up, experts * inner),
        _first_rows(down, experts * EXPERT_OUTPUTS),
    ]
    rows = sum(matrix.rows for matrix in matrices)
    biases = [_first_values(vector, rows) for vector in biases]
    # Each row goes to one expert, and the experts take turns.
    chosen = np.arange(case.rows) % experts
    route = case.constant(np.stack([chosen, case.rng.uniform(0.5, 1, case.rows)], axis=1))
    x = case.random(op.inputs[0].width)
    return case.finish(op, [x, route], [case.random(EXPERT_OUTPUTS)], matrices + biases)


def _head_matmul_case(op: Op, stack: Tensor) -> OpCase:
    case = _CaseBuilder()
    stack = _first_rows(stack, MAX_EXPERTS * op.head_dim)
    x = case.random(stack.rows // op.head_dim * stack.columns)
    return case.finish(op, [x], [case.random(stack.rows)], [stack])


def _pair_scores_case(op: Op, tables: list[Tensor]) -> OpCase:
    case = _CaseBuilder()
    tables = [_first_rows(table, MAX_CANDIDATE_TOKEN) for table in tables]
    tokens = case.rng.integers(0, tables[0].rows, (case.rows, op.inputs[0].width // 2))
    candidates = case.constant(np.hstack([tokens, case.rng.standard_normal(tokens.shape)]))
    inputs = [case.graph.select(candidates), case.random(op.inputs[1].width, selected=True)]
    return case.finish(op, inputs, [case.random(op.outputs[0].width, selected=True)], tables)


def _attention_case(op: Op, cache: KvCacheSpec, sinks: list[Tensor]) -> OpCase:
    """This serves every op that reads a KV cache. One KV head is kept, with its query heads."""
    case = _CaseBuilder(CONTEXT if op.kind == lib.LB_RANK_BLOCKS else ATTENTION_ROWS)
    width = op.inputs[0].width // cache.n_kv_heads
    n_heads = width // cache.head_dim
    mask_width = n_heads * CONTEXT_BLOCKS
    op = replace(op, cache=case.graph.kv_cache(cache._replace(n_kv_heads=1)))
    keys = case.random(cache.head_dim)
    case.graph.store_kv(op.cache, keys, None if cache.latent_dim else case.random(cache.head_dim))
    if op.kind == lib.LB_RANK_BLOCKS:
        return case.finish(op, [case.random(width)], [case.random(mask_width)], [])

    # The model's own scale may count on norms that the case lacks.
    op = replace(op, scalar=cache.head_dim**-0.5)
    if op.kind == lib.LB_SALIENCE:
        queries = case.random(width, selected=True)
        return case.finish(op, [queries], [case.random(CONTEXT, selected=True)], [])
    masks = [case.constant(case.rng.integers(0, 2, (case.rows, mask_width))) for _ in op.inputs[1:]]
    inputs = [case.random(width), *masks]
    sinks = [_first_values(vector, n_heads) for vector in sinks]
    return case.finish(op, inputs, [case.random(n_heads * cache.value_dim)], sinks)


def _full_size_case(graph: Graph, op: Op, weights: list[Tensor]) -> OpCase:
    """The remaining ops are cheap, so only a vocabulary's worth of logits is cut down."""
    case = _CaseBuilder()
    if op.state != NONE:
        op = replace(op, state=case.graph.state(*graph.states[op.state]))
    if op.kind == lib.LB_READ_STATE:  # it reads what a two-tap convolution has written
        width = op.outputs[0].width
        taps = Tensor.from_array("taps", np.ones(2 * width))
        case.graph.conv(op.state, case.random(width), taps, Activation.IDENTITY)

    def operand(value: Value, selected: bool) -> Value:
        if op.kind in (lib.LB_SOFTCAP, lib.LB_SCALE, lib.LB_TOP_K, lib.LB_SAMPLE):
            return case.random(min(value.width, MAX_LOGITS), selected)
        return case.random(value.width, selected)

    inputs = [operand(value, op.kind == lib.LB_SAMPLE) for value in op.inputs]
    outputs = [operand(value, op.kind == lib.LB_SELECT) for value in op.outputs]
    return case.finish(op, inputs, outputs, weights)


def _first_rows(matrix: Tensor, rows: int) -> Tensor:
    return replace(matrix, shape=(min(rows, matrix.rows), matrix.columns))


def _first_values(vector: Tensor, count: int) -> Tensor:
    return Tensor.from_array(vector.name, vector.to_array()[:count])
