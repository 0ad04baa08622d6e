"""A chain gives what its steps give when the host carries each token to the next."""

import numpy as np
import pytest

from lucebox.engine import (
    NONE,
    Chain,
    Graph,
    KvCacheSpec,
    Limits,
    Program,
    Row,
    Sampling,
    Tensor,
    Weights,
)
from lucebox.errors import EngineError
from support.stepping import chain, device_for, program_for, sequence_of

VOCABULARY = 50
WIDTH = 32
LIMITS = Limits(rows=64, outputs=12, context=100, pages=4)
SAMPLING = Sampling(3.0, seed=5, logprobs=2)
SECOND_PASS = 1


def matrix(name, rows=VOCABULARY):
    rng = np.random.default_rng(list(name.encode()))
    return Tensor.from_array(name, rng.standard_normal((rows, WIDTH)) / 2)


def add_pass(graph, name, cache=None, table_rows=VOCABULARY):
    x = graph.embed(matrix(f"{name} table", table_rows))
    if cache is not None:
        graph.store_kv(cache, x, x)
        graph.add(x, graph.attention(cache, x, 0.1))
    graph.sample(graph.matmul(x, matrix(f"{name} head"))[0])


@pytest.fixture(scope="module")
def program():
    graph = Graph()
    cache = graph.kv_cache(KvCacheSpec(1, WIDTH))
    add_pass(graph, "first", cache)
    add_pass(graph, "second", cache)
    add_pass(graph, "narrow", table_rows=VOCABULARY - 1)
    return program_for(graph, limits=LIMITS)


@pytest.mark.parametrize("stride", [0, 1])
def test_a_chain_gives_the_bits_of_its_steps(program, stride):
    """The first sequence crosses into a new page, and the second may sample no token at all."""
    sequences = [sequence_of([], SAMPLING, pages) for pages in ([0, 1], [2], [3])]
    sequences[1].mask = bytes(8)
    program.step(chain([position % VOCABULARY for position in range(62)]), sequences)
    first = [Row(7, 62, 0, output=True), Row(8, 0, 1, output=True), Row(9, 0, 2, output=True)]
    found = program.submit(first, sequences, chain=Chain(3, SECOND_PASS, stride)).wait()

    rows = first
    wanted = program.step(rows, sequences)
    for _ in range(3):
        rows = [
            row._replace(token=max(0, sampled.token), position=row.position + stride)
            for row, sampled in zip(rows, wanted[-3:], strict=True)
        ]
        wanted += program.step(rows, sequences, SECOND_PASS)
    assert [sampled.token for sampled in found[1::3]] == [NONE] * 4
    assert found[0::3] == wanted[0::3] and found[2::3] == wanted[2::3]
    assert len({sampled.token for sampled in found}) > 4


ROW = Row(1, 0, output=True)


def test_links_that_are_too_large_to_queue_together_take_turns():
    """A GPU has room for only one step that biases this many tokens."""
    vocabulary = 8192
    graph = Graph()
    graph.sample(
        graph.matmul(graph.embed(matrix("table", vocabulary)), matrix("table", vocabulary))[0]
    )
    program = program_for(graph, limits=Limits(rows=2, outputs=2, context=64, pages=1))
    biases = dict.fromkeys(range(vocabulary), 0.0) | {77: 100.0}
    sequences = [sequence_of([], Sampling(logit_bias=biases, logprobs=0), [0])]
    found = program.submit([ROW], sequences, chain=Chain(1, 0, 1)).wait()
    assert found == [program.step([ROW._replace(token=token)], sequences)[0] for token in (1, 77)]


@pytest.mark.parametrize(
    ("rows", "links", "message"),
    [
        ([ROW], Chain(12, 1, 1), "cannot have 12 links"),
        ([ROW], Chain(-1, 1, 1), "cannot have -1 links"),
        ([ROW], Chain(1, 1, 2), "stride must be 0 or 1"),
        ([ROW], Chain(1, 3, 1), "there is no pass 3"),
        ([ROW], Chain(1, 2, 1), "pass 2 cannot go on"),
        ([Row(1, 0)], Chain(1, 1, 1), "one plain output row"),
        ([ROW._replace(draft=True)], Chain(1, 1, 1), "one plain output row"),
        (chain([1, 2], outputs=[0, 1]), Chain(1, 1, 1), "one plain output row"),
        ([Row(1, 62, output=True)], Chain(2, 1, 1), "position 64, which has no page"),
        ([Row(1, 98, 1, output=True)], Chain(2, 1, 1), "position 100, which has no page"),
        ([Row(1, 0, 2, output=True)], Chain(1, 1, 1), "no penalties"),
    ],
)
def test_a_bad_chain_is_refused_and_leaves_nothing_pending(program, rows, links, message):
    penalised = sequence_of([1], Sampling(presence_penalty=1.0))
    sequences = [sequence_of([1]), sequence_of([1], pages=[1, 2]), penalised]
    with pytest.raises(EngineError, match=message):
        program.submit(rows, sequences, chain=links)
    assert len(program.step([ROW], sequences)) == 1


def test_a_chain_stays_on_one_device():
    graph = Graph()
    add_pass(graph, "first")
    add_pass(graph, "second")
    tensors = list(graph.tensors.values())
    weights = [Weights(device_for(), part) for part in (tensors[:2], tensors[2:])]
    with pytest.raises(EngineError, match="must lie on one device"):
        Program(graph, weights, LIMITS).submit([ROW], [sequence_of([1])], chain=Chain(1, 1, 1))
