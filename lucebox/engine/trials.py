"""Cuts an op out of a graph, small enough for the CPU's reference to run it in a moment."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lucebox.engine.graph import Graph
from lucebox.engine.native import lib
from lucebox.engine.ops import Activation, Op, Value
from lucebox.engine.tensor import Tensor

CONTEXT = 9 * lib.LB_BLOCK_TOKENS  # which leaves sparse attention something to skip
MATRIX_ROWS, EXPERTS, EXPERT_OUTPUTS, WIDEST = 144, 3, 32, 20_000
PLAIN_ROWS, ATTENTION_ROWS = 70, 270  # enough for the prefill kernels, and for two spans


class Trial(NamedTuple):
    graph: Graph
    op: Op  # its inputs are random, and chosen by the token
    rows: int


def form_of(graph: Graph, op: Op, tensors: dict[str, Tensor]) -> Hashable:
    """Ops of one form run the same code on the same shapes."""
    weights = tuple((tensors[name].type.name, tensors[name].shape) for name in op.weights)
    cache = graph.caches[op.cache] if op.cache >= 0 else None
    widths = tuple(value.width for value in op.operands)
    return op.kind, op.flags, int(op.activation), op.head_dim, weights, cache, widths


def trial_for(whole: Graph, op: Op, tensors: dict[str, Tensor]) -> Trial:
    """The op keeps its real weights, its columns and its head size. It loses outputs and heads."""
    graph, random = Graph(), np.random.default_rng(0)
    weights = [tensors[name] for name in op.weights]
    ins, outs = ([min(v.width, WIDEST) for v in values] for values in (op.inputs, op.outputs))
    rows = PLAIN_ROWS

    def given(width: int, values: np.ndarray | None = None) -> Value:
        values = random.standard_normal((rows, width), np.float32) if values is None else values
        return graph.embed(Tensor.from_array(f"input {len(graph.ops)}", values))

    special: dict[int, Value] = {}
    if op.kind in (lib.LB_EMBED, lib.LB_MATMUL, lib.LB_GLU):
        weights = [_top(weight, MATRIX_ROWS) for weight in weights]
        ins = [value.width for value in op.inputs]
        outs = [w.columns if op.kind == lib.LB_EMBED else w.rows for w in weights][: len(outs)]
        rows = min(rows, weights[0].rows) if op.kind == lib.LB_EMBED else rows
    elif op.kind == lib.LB_EXPERTS:
        inner = weights[2].columns
        count = min(EXPERTS, weights[0].rows // inner)
        weights = [
            *(_top(w, count * inner) for w in weights[:2]),
            _top(weights[2], count * EXPERT_OUTPUTS),
        ]
        route = np.stack([np.arange(rows) % count, random.uniform(0.5, 1, rows)], 1)
        outs, special[1] = [EXPERT_OUTPUTS], given(2, route)
    elif op.cache >= 0:
        cache = whole.caches[op.cache]
        width = op.inputs[0].width // cache.heads
        mask = width // cache.head_dim * CONTEXT // lib.LB_BLOCK_TOKENS
        rows = CONTEXT if op.kind == lib.LB_RANK_BLOCKS else ATTENTION_ROWS
        op = replace(op, cache=graph.kv_cache(cache._replace(heads=1)))
        graph.store_kv(op.cache, given(cache.head_dim), given(cache.head_dim))
        ins = [width, mask][: len(ins)]
        outs = [{lib.LB_RANK_BLOCKS: mask, lib.LB_SALIENCE: CONTEXT}.get(op.kind, width)]
        if len(ins) > 1:
            special[1] = given(mask, random.integers(0, 2, (rows, mask)))
        if op.kind != lib.LB_RANK_BLOCKS:  # a model's own scale may count on norms that are cut off
            op = replace(op, scalar=cache.head_dim**-0.5)
    elif op.kind not in (lib.LB_SOFTCAP, lib.LB_SCALE, lib.LB_SAMPLE):
        ins, outs = ([v.width for v in values] for values in (op.inputs, op.outputs))
    if op.state >= 0:
        op = replace(op, state=graph.state(*whole.states[op.state]))
    if op.kind == lib.LB_READ_STATE:
        taps = Tensor.from_array("taps", np.ones(2 * outs[0]))
        graph.conv(op.state, given(outs[0]), taps, Activation.IDENTITY)

    def operand(value: Value, selected: bool) -> Value:
        return graph.select(value) if selected else value

    selects = op.kind in (lib.LB_SALIENCE, lib.LB_SAMPLE)
    inputs = [operand(special.get(i) or given(width), selects) for i, width in enumerate(ins)]
    outputs = [operand(given(width), selects or op.kind == lib.LB_SELECT) for width in outs]
    graph.tensors |= {weight.name: weight for weight in weights}
    graph.ops.append(op := replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
    return Trial(graph, op, rows)


def _top(matrix: Tensor, rows: int) -> Tensor:
    return replace(matrix, shape=(min(rows, matrix.rows), matrix.columns))
