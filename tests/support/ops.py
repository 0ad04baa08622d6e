"""Feeds single ops with known values, and judges their results."""

from dataclasses import replace

import numpy as np

from lucebox.engine import Activation, Graph, KvCacheSpec, KvTypes, Tensor
from support.stepping import LIMITS, chain, program_for, sequence_of

MATMUL_ERROR = 4e-6  # relative to the sum of the terms' magnitudes


def run(graph, kernels, count, types=KvTypes(), **options):  # noqa: B008
    """Returns the last op's outputs for the tokens 0, 1, 2 and so on."""
    tokens = list(range(count))
    program = program_for(graph, kernels, limits=replace(LIMITS, kv_types=types))
    return program.trace(chain(tokens), [sequence_of(tokens, **options)], graph.ops[-1])


def given(graph, values, name="input"):
    """Returns a value of the graph whose row for token i is values[i]."""
    return graph.embed(Tensor.from_array(name, values))


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def exact_inputs(rows, columns):
    """Returns values that 8-bit quantisation keeps exact, so a matmul can be checked tightly."""
    rng = np.random.RandomState(rows)
    codes = rng.randint(-127, 128, (rows, columns))
    codes[:, ::32] = 127
    codes[0] = -127  # This row gives the largest sums that a kernel can meet.
    return codes * 2.0 ** rng.randint(-9, -5, (rows, 1))


def assert_matmul(actual, x, weights, before=0):
    bound = MATMUL_ERROR * (np.abs(x) @ np.abs(weights).T + np.abs(before))
    assert (np.abs(actual - (before + x @ weights.T)) <= bound).all()


def graph_of_rare_ops():
    """Returns a graph of the ops and operands that few families use."""

    def tensor(name, *shape):
        return Tensor.from_array(name, normal(*shape, seed=len(name)) / 4)

    graph = Graph()
    x = graph.embed(tensor("table", 40, 64))
    graph.scale_by_position(x, 0.1, 16384)
    rotated = graph.slice(x, 16, 16, n_heads=2)
    graph.rope(rotated, graph.rope_angles(tensor("frequencies", 8), offset=1), 16)
    q = graph.concat(graph.head_matmul(x, tensor("stack", 64, 32), 2), rotated, n_heads=2)
    cache = graph.kv_cache(KvCacheSpec(1, 48, latent_dim=32))
    graph.store_kv(cache, graph.slice(x, 0, 48))
    x = graph.attention(cache, q, 0.1, sinks=tensor("sinks", 2))
    x = graph.dynamic_conv(x, graph.slice(x, 0, 8), tensor("base", 128))

    matrices = [tensor("gate", 128, 64), tensor("up", 128, 64), tensor("down", 256, 32)]
    biases = [tensor(f"{matrix.name} biases", matrix.rows) for matrix in matrices]
    route = graph.top_k(graph.slice(x, 0, 4), 2)
    x = graph.experts(x, route, matrices, Activation.QUICK_GELU, None, biases, limit=1)
    tables = tensor("predecessors", 50, 64), tensor("successors", 50, 64)
    graph.output(graph.pair_scores(graph.top_k(x, 3), x, *tables))
    return graph
