"""The ops that only draft models use, against numpy."""

import numpy as np
import pytest

from lucebox.engine import NONE, Graph, Row, Tensor, WeightType
from support.matrices import random_matrix
from support.ops import given, normal, run
from support.stepping import program_for, sequence_of

# The first sequence is a tree and the second a chain. A row's token is its index.
PARENTS = [NONE, 0, 1, 2, 1, 4, NONE, 6, 7]
SECOND_ROOT = 6


def ancestry(row):
    return [] if row == NONE else [row, *ancestry(PARENTS[row])]


def two_blocks(outputs=()):
    rows = [
        Row(i, 4 + len(ancestry(i)), int(i >= SECOND_ROOT), parent, i in outputs, draft=True)
        for i, parent in enumerate(PARENTS)
    ]
    return rows, [sequence_of([0] * 5, pages=[page]) for page in range(2)]


@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (2, 20), (3, 300)])
def test_dynamic_conv_follows_ancestors_within_the_step(kernels, taps, groups):
    x = normal(9, 300)
    own = normal(9, taps, groups, seed=1)
    base = normal(taps, 300, seed=2)
    graph = Graph()
    inputs = given(graph, x), given(graph, own.reshape(9, -1), "own")
    graph.dynamic_conv(*inputs, Tensor.from_array("base", base.ravel()))
    (actual,) = program_for(graph, kernels).trace(*two_blocks(), graph.ops[-1])
    weights = base + own.repeat(300 // groups, 2)
    for row in range(9):
        sources = ancestry(row)[:taps]
        expected = (weights[row, : len(sources)] * x[sources]).sum(0)
        np.testing.assert_allclose(actual[row], expected, atol=1e-5)


@pytest.mark.parametrize(("width", "k"), [(1, 1), (40, 40), (5000, 16)])
def test_top_k(kernels, width, k):
    x = normal(5, width)
    x[1] = x[1].round()  # Ties go to the lower index.
    x[2] = 0
    x[3].sort()
    x[4, ::1024] += 100  # On a GPU, one thread holds all of these.
    graph = Graph()
    for row in x:  # A GPU rounds a table, but not a vector.
        values = given(graph, np.zeros((1, width)), "zeros")
        graph.bias(values, Tensor.from_array(f"row {len(graph.ops)}", row))
        graph.top_k(values, k)
        best = np.argsort(-row, kind="stable")[:k]
        assert (run(graph, kernels, 1)[0] == np.hstack([best, row[best]])).all()


def test_top_k_names_distinct_indices_whatever_the_values(kernels):
    graph = Graph()
    values = given(graph, np.zeros((1, 5)))
    graph.bias(values, Tensor.from_array("values", [-np.inf, np.nan, 1, np.inf, -np.inf]))
    graph.top_k(values, 5)
    assert run(graph, kernels, 1)[0][0, :5].tolist() == [1, 3, 2, 0, 4]


@pytest.mark.parametrize("kinds", [("F32", "BF16"), ("Q8_0", "Q4_K")], ids="-".join)
def test_pair_scores(kernels, kinds):
    k = 3
    pairs = [random_matrix(kind, WeightType[kind], 45, 256, seed=i) for i, kind in enumerate(kinds)]
    logits = normal(9, 45)
    gates = normal(9, 256, seed=1)
    graph = Graph()
    candidates = graph.top_k(given(graph, logits), k)
    tables = (table for table, _ in pairs)
    graph.output(graph.pair_scores(candidates, given(graph, gates, "gates"), *tables))
    outputs = [1, 2, 3, 4, 5, 6, 8]
    actual = program_for(graph, kernels).forward(*two_blocks(outputs))

    best = np.argsort(-logits)[:, :k]
    earlier = {1: [0] * k, 2: best[1], 3: best[2], 4: [1] * k, 5: best[4], 6: [6] * k, 8: [7] * k}
    predecessors, successors = (values for _, values in pairs)
    for found, row in zip(actual, outputs, strict=True):
        products = (predecessors[earlier[row]] * gates[row]) @ successors[best[row]].T
        expected = logits[row, best[row]] + products
        assert (found[:k] == best[row]).all()
        np.testing.assert_allclose(found[k:], expected.ravel(), atol=1e-5 * np.abs(products).max())
