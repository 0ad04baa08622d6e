"""Offloaded experts, in programs that are only layers of experts with given routes."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from emulator import counts_of
from expert_cache import LeastUsed, Shape, step_hits

from lucebox.engine import (
    Activation,
    Cpu,
    Graph,
    Limits,
    MetaDevice,
    Program,
    Tensor,
    Weights,
    WeightType,
    program_memory,
)
from lucebox.errors import EngineError
from support.matrices import random_matrix
from support.ops import given, normal
from support.stepping import chain, device_for, sequence_of

SHAPE = Shape(layers=4, experts=6, top_k=2)
EXPERTS = SHAPE.layers * SHAPE.experts
WIDTH = 32
LARGE = 130  # rows of a step that fetches ahead
LIMITS = Limits(rows=LARGE, outputs=LARGE, context=192, pages=3)
ALL = 1 << 40
HELD_BACK_BYTES = 256 << 20  # Experts leave these for programs to pin.
ARENA_BYTES = 128  # for each row; they are all that a resident model's step sends


def skewed_routes(tokens, shape=SHAPE):
    """Each layer has favourites of its own, so that placement matters."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(shape[:2]) + rng.gumbel(size=(tokens, *shape[:2]))
    return np.argsort(-logits)[..., : shape.top_k].astype(np.int16)


ROUTES = skewed_routes(LARGE)


def layers_graph(types=(WeightType.Q8_0,), has_biases=False, shape=SHAPE):
    """Token i takes row i of the skewed routes. The layers take the types in turn."""
    routes = skewed_routes(LARGE, shape)
    graph = Graph()
    x = given(graph, normal(LARGE, WIDTH))
    total = given(graph, np.zeros((LARGE, WIDTH)), "zeros")
    rows = shape.experts * WIDTH
    for layer in range(shape.layers):
        kind = types[layer % len(types)]
        matrices = [
            random_matrix(f"{layer}.{i}", kind, rows, WIDTH, seed=3 * layer + i)[0]
            for i in range(3)
        ]
        biases = [
            Tensor.from_array(f"{layer}.b{i}", normal(rows, seed=layer + i)) for i in range(3)
        ]
        route = np.hstack([routes[:, layer], np.ones((LARGE, shape.top_k))])
        route = given(graph, route, f"{layer}.route")
        graph.experts(x, route, matrices, Activation.SILU, total, biases if has_biases else ())
    graph.output(total)
    return graph


def offloaded(graph):
    stacks = graph.expert_stacks
    return [replace(t, is_offloaded=t.name in stacks) for t in graph.tensors.values()]


def run(program, tokens):
    rows = chain(list(tokens), outputs=range(LARGE))
    return program.forward(rows, [sequence_of(list(tokens))])


@pytest.fixture
def device(gpu):
    with closing(device_for(gpu)) as opened:
        yield opened


def cached(weights, graph, share):
    """Returns a program whose expert cache holds this share of the experts."""
    whole = program_memory(
        weights.device, graph, weights.tensors, replace(LIMITS, expert_cache=ALL)
    )
    size = int(share * whole.expert_cache * 1.001)  # A pool rounds its slots down.
    return Program(graph, [weights], replace(LIMITS, expert_cache=size))


def with_share(device, share):
    graph = layers_graph()
    weights = Weights(device, offloaded(graph))
    return cached(weights, graph, share), weights.offloaded_bytes // EXPERTS


STEPS = [[0], [1], [2], range(3, 12), range(LARGE), [5], [6]]


@pytest.mark.parametrize(
    ("types", "has_biases"),
    [((WeightType.Q8_0,), False), ((WeightType.Q4_0, WeightType.FP8, WeightType.Q4_0), True)],
    ids=["one pool", "two pools, with row scales and biases"],
)
def test_the_bits_are_those_of_resident_experts(device, types, has_biases):
    graph = layers_graph(types, has_biases)
    resident = Program(graph, [Weights(device, graph.tensors.values())], LIMITS)
    wanted = run(resident, range(LARGE))
    assert np.isfinite(wanted).all() and len(np.unique(wanted)) > LARGE
    weights = Weights(device, offloaded(graph))
    for share in (0, 0.6):
        program = cached(weights, graph, share)
        assert program.memory == program_memory(device, graph, weights.tensors, program.limits)
        for tokens in STEPS:
            assert (run(program, tokens) == wanted[list(tokens)]).all()


def test_the_cache_keeps_to_its_size(device):
    graph = layers_graph((WeightType.Q8_0, WeightType.Q4_0))
    weights = Weights(device, offloaded(graph))
    assert (
        weights.nbytes + weights.offloaded_bytes == Weights(device, graph.tensors.values()).nbytes
    )
    capacities = []
    for size in np.linspace(0, 2 * weights.offloaded_bytes, 9, dtype=int).tolist():
        program = Program(graph, [weights], replace(LIMITS, expert_cache=size))
        least = weights.offloaded_bytes // 2  # one of the two layers of each type
        assert least <= program.memory.expert_cache <= max(least, size)
        capacities.append(program.expert_stats.capacity)
    assert capacities == [12, 12, 12, 18, *[EXPERTS] * 5]


@pytest.mark.parametrize(
    "shape",
    [SHAPE, pytest.param(Shape(layers=3, experts=200, top_k=40), marks=pytest.mark.slow)],
    ids=["few slots", "several warps, with several slots to a thread"],
)
def test_placement_is_that_of_the_benchmarks_model(device, shape):
    graph = layers_graph(shape=shape)
    program = cached(Weights(device, offloaded(graph)), graph, 0.5)
    model = LeastUsed(shape, program.expert_stats.capacity)
    routes = skewed_routes(LARGE, shape)
    hits = 0
    for tokens in [*([token] for token in range(12)), range(12, 20), [20], [21, 22], [23]]:
        run(program, tokens)
        hits += step_hits(model, routes[list(tokens)])
        assert program.expert_stats.hits == hits
    assert hits > program.expert_stats.misses > program.expert_stats.experts


def test_only_misses_cross_the_bus_and_a_step_is_one_graph(emulator, device):
    program, expert_bytes = with_share(device, 0.4)
    for token in range(6):
        stats, before = program.expert_stats, counts_of(device.library)
        run(program, [token])
        counts = counts_of(device.library).since(before)
        misses = program.expert_stats.misses - stats.misses
        assert misses + program.expert_stats.hits - stats.hits == SHAPE.layers * SHAPE.top_k
        assert program.expert_stats.fetched_bytes - stats.fetched_bytes == misses * expert_bytes
        assert 0 < counts.bytes_to_device - misses * expert_bytes < expert_bytes // 10
        assert counts.replays == (token > 0)


@pytest.mark.parametrize(("share", "fetched_ahead"), [(0, 0), (0.5, EXPERTS - SHAPE.experts)])
def test_a_prefill_brings_each_expert_once(emulator, device, share, fetched_ahead):
    """With room for two layers, all but the first come while the one before is computed."""
    program, expert_bytes = with_share(device, share)
    before = counts_of(device.library)
    run(program, range(LARGE))
    counts = counts_of(device.library).since(before)
    assert 0 < counts.bytes_to_device - EXPERTS * expert_bytes < LARGE * ARENA_BYTES
    assert counts.bytes_aside == fetched_ahead * expert_bytes


def test_use_counts_fill_a_new_cache_with_the_most_used(device):
    first, _ = with_share(device, 0.4)
    for _ in range(2):
        run(first, [7] * 64)
    counts = first.read_use_counts().reshape(SHAPE[:2])
    chosen = np.take_along_axis(counts, ROUTES[7].astype(int), axis=1)
    # They began at a third, and two half-lives have passed.
    assert chosen == pytest.approx(5 / 6) and np.median(counts) == pytest.approx(1 / 12)

    second, expert_bytes = with_share(device, 0.4)
    second.write_use_counts(counts.ravel())
    assert second.expert_stats.fetched_bytes == chosen.size * expert_bytes
    run(second, [7])
    assert (second.expert_stats.hits, second.expert_stats.misses) == (chosen.size, 0)
    first.write_use_counts(counts.ravel())  # as after the trial steps of a first start
    assert (first.expert_stats.hits, first.expert_stats.misses) == (0, 0)
    for wrong in (np.ones(EXPERTS + 1), np.full(EXPERTS, np.nan), -np.ones(EXPERTS)):
        with pytest.raises(EngineError, match=r"experts are offloaded|must be 0 or more"):
            second.write_use_counts(wrong)


@pytest.mark.parametrize("pinned_layers", [0, 2])
def test_experts_that_cannot_be_pinned_give_the_same_bits(emulator, device, pinned_layers):
    graph = layers_graph(has_biases=True)
    resident = Program(graph, [Weights(device, graph.tensors.values())], LIMITS)
    wanted = run(resident, range(LARGE))
    resident.close()
    layer_bytes = Weights(MetaDevice("cuda"), offloaded(graph)).offloaded_bytes // SHAPE.layers
    before = counts_of(device.library)
    emulator("PINNED", before.pinned_bytes + HELD_BACK_BYTES + pinned_layers * layer_bytes)
    weights = Weights(device, offloaded(graph))
    assert weights.unpinned_bytes == (SHAPE.layers - pinned_layers) * layer_bytes
    assert counts_of(device.library).since(before).pinned_bytes == pinned_layers * layer_bytes
    program = cached(weights, graph, 0.5)
    for tokens in STEPS:
        assert (run(program, tokens) == wanted[list(tokens)]).all()


def test_a_program_says_when_its_own_buffers_cannot_be_pinned(emulator, device):
    emulator("PINNED", 0)
    with pytest.raises(EngineError, match="the system would not pin"):
        with_share(device, 0)


def test_only_a_gpus_experts_can_be_offloaded(device):
    graph = layers_graph()
    with closing(Cpu(1)) as cpu, pytest.raises(EngineError, match="only a GPU's experts"):
        Weights(cpu, offloaded(graph))
    tensors = {tensor.name: tensor for tensor in offloaded(graph)}
    mixed = tensors | {"1.2": graph.tensors["1.2"]}
    with pytest.raises(EngineError, match="must be offloaded together"):
        Program(graph, [Weights(device, mixed.values())], LIMITS)
    dense = Graph()
    dense.output(dense.matmul(given(dense, normal(2, WIDTH)), tensors["0.0"])[0])
    with pytest.raises(EngineError, match="which only experts can be"):
        Program(
            dense, [Weights(device, (dense.tensors | {"0.0": tensors["0.0"]}).values())], LIMITS
        )
