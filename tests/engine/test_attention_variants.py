"""Attention with sinks, with a latent cache, and to a cache that another layer or pass filled."""

from dataclasses import replace

import numpy as np
import pytest

from lucebox.engine import CacheUnit, Graph, KvCacheSpec, KvType, KvTypes, Row, Tensor
from support.ops import given, normal, run
from support.stepping import (
    IS_EMULATED,
    LIMITS,
    attention_tolerance,
    chain,
    logits_at,
    logits_of,
    program_for,
    sequence_of,
)

COUNT = 270  # two KV splits
PAGES = [30, 2, 17, 5, 39]


def expected_attention(q, k, v, scale, window=0, sinks=None):
    """The operands are [position][head][dimension]."""
    count, heads, _ = q.shape
    k, v = (x.astype(np.float16).astype(float).repeat(heads // x.shape[1], 1) for x in (k, v))
    weights = np.exp(scale * q.swapaxes(0, 1) @ k.transpose(1, 2, 0))
    weights = np.triu(np.tril(weights), 1 - (window or count))
    totals = weights.sum(-1, keepdims=True)
    if sinks is not None:
        totals += np.exp(sinks.astype(float))[:, None, None]
    return (weights / totals @ v.swapaxes(0, 1)).swapaxes(0, 1).reshape(count, -1)


def by_token(graph, x, name):
    return given(graph, x.reshape(len(x), -1), name)


def attention_graph(spec, heads, sinks=None):
    """Returns a graph that ends in attention, and its queries, keys and values by token."""
    q = normal(COUNT, heads, spec.head_dim)
    k = normal(COUNT, spec.n_kv_heads, spec.head_dim, seed=1)
    v = normal(*k.shape, seed=2)
    graph = Graph()
    cache = graph.kv_cache(spec)
    if spec.latent_dim:
        v = k[..., : spec.latent_dim]
        graph.store_kv(cache, by_token(graph, k, "k"))
    else:
        graph.store_kv(cache, by_token(graph, k, "k"), by_token(graph, v, "v"))
    vector = None if sinks is None else Tensor.from_array("sinks", sinks)
    graph.attention(cache, by_token(graph, q, "q"), spec.head_dim**-0.5, sinks=vector)
    return graph, (q, k, v)


def last_rows(graph, kernels, count, types=KvTypes()):  # noqa: B008
    """Fills the cache, and attends from the last rows only, which is quick on any device."""
    tokens = list(range(COUNT))
    sequence = sequence_of(tokens, pages=PAGES)
    program = program_for(graph, kernels, limits=replace(LIMITS, kv_types=types))
    program.trace(chain(tokens[:-count]), [sequence], graph.ops[-2])
    return program.trace(chain(tokens[-count:], COUNT - count), [sequence], graph.ops[-1])[0]


@pytest.mark.parametrize("window", [0, 128])
def test_sinks(kernels, window):
    sinks = np.array([-200, -1, 0, 3, 6, 200], np.float32)
    graph, qkv = attention_graph(KvCacheSpec(2, 64, window), 6, sinks)
    (actual,) = run(graph, kernels, COUNT, pages=PAGES)
    expected = expected_attention(*qkv, 1 / 8, window, sinks)
    np.testing.assert_allclose(actual, expected, atol=attention_tolerance(kernels))


@pytest.mark.parametrize(
    ("spec", "heads"),
    [
        (KvCacheSpec(1, 576, latent_dim=512), 20),
        (KvCacheSpec(2, 42, window=100, latent_dim=32), 4),
        (KvCacheSpec(1, 64, latent_dim=64), 1),
    ],
)
def test_a_latent_cache_serves_its_keys_as_values(kernels, spec, heads):
    graph, qkv = attention_graph(spec, heads)
    expected = expected_attention(*qkv, spec.head_dim**-0.5, spec.window)[-3:]
    actual = last_rows(graph, kernels, 3)
    np.testing.assert_allclose(actual, expected, atol=attention_tolerance(kernels))


@pytest.mark.parametrize(("kind", "loss"), [("Q8_0", 0.015), ("Q4_0", 0.2), ("TQ3_0", 0.4)])
@pytest.mark.parametrize(("head_dim", "latent_dim"), [(576, 512), (64, 32), (96, 64)])
def test_a_quantised_latent_cache(kernels, kind, loss, head_dim, latent_dim):
    """In a head of 64, the rotation mixes the latent with the dimensions after it."""
    graph, qkv = attention_graph(KvCacheSpec(1, head_dim, latent_dim=latent_dim), 2)
    types = KvTypes(keys=KvType[kind])
    actual = last_rows(graph, kernels, 3, types)
    expected = expected_attention(*qkv, head_dim**-0.5)[-3:]
    assert 0.1 * loss < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < loss
    np.testing.assert_allclose(actual, last_rows(graph, "reference", 3, types), atol=2e-3)


@pytest.mark.parametrize("kind", [kind for kind in KvType if kind is not KvType.F32], ids=str)
def test_a_latent_page_is_stored_once_and_can_be_copied(kernels, kind):
    spec = KvCacheSpec(1, 576, latent_dim=512)
    graph, _ = attention_graph(spec, 1)
    types = KvTypes(kind, KvType.F16)
    program = program_for(graph, kernels, limits=replace(LIMITS, kv_types=types))
    assert program.memory.page == 64 * spec.token_bytes(types) == 64 * 576 * kind.bits / 8

    def attend_after(page):
        return program.trace(chain([64], 64), [sequence_of([], pages=[page, 9])], graph.ops[-1])[0]

    program.trace(chain(range(64)), [sequence_of([], pages=[3])], graph.ops[-2])
    program.write(CacheUnit.PAGE, 4, program.read(CacheUnit.PAGE, 3))
    program.copy(CacheUnit.PAGE, 5, 3)
    assert (attend_after(4) == attend_after(3)).all()
    assert (attend_after(5) == attend_after(3)).all()


@pytest.mark.parametrize("window", [0, 20])
def test_a_later_pass_reads_a_cache_and_leaves_it_alone(kernels, window):
    graph, (_, k, v) = attention_graph(KvCacheSpec(1, 32, window), 2)
    graph.output(graph.ops[-1].outputs[0])
    q = normal(COUNT, 4, 32, seed=3)
    reader = graph.output(graph.attention(0, by_token(graph, q, "later q"), 0.2))
    program = program_for(graph, kernels)
    sequences = [sequence_of(range(COUNT), pages=PAGES)]
    program.forward(chain(range(COUNT)), sequences)
    unit, index = (CacheUnit.SLOT, 0) if window else (CacheUnit.PAGE, PAGES[-1])
    before = program.read(unit, index)
    actual = program.forward([Row(COUNT - 1, COUNT - 1, output=True)], sequences, reader)
    expected = expected_attention(q, k, v, 0.2, window)[-1:]
    np.testing.assert_allclose(actual, expected, atol=attention_tolerance(kernels))
    assert program.read(unit, index) == before


@pytest.mark.parametrize("kind", [KvType.F16, KvType.Q4_0], ids=str)
@pytest.mark.parametrize(
    "spec",
    [KvCacheSpec(1, 96, latent_dim=64), KvCacheSpec(1, 32, window=40)],
    ids=["latent", "ring"],
)
def test_the_same_bits_in_any_chunk_or_tree(kernels, spec, kind):
    """Two layers attend to one cache, the first of them with sinks."""
    if kernels == "reference":
        pytest.skip("the reference has only one way to compute anything")
    graph, _ = attention_graph(spec, 3, normal(3))
    first = graph.ops[-1].outputs[0]
    second = graph.attention(0, given(graph, normal(COUNT, 2 * spec.head_dim), "later q"), 0.2)
    graph.sample(graph.concat(graph.concat(first, second), given(graph, np.eye(COUNT), "tokens")))
    limits = replace(LIMITS, kv_types=KvTypes(kind, kind))
    program = program_for(graph, kernels, limits=limits)
    tokens = list(range(COUNT))
    positions = [0, 63, 64, *range(252, 262)]
    expected = logits_at(program, tokens, positions, chunk=COUNT)
    for chunk in [(1, 7, 100)] if IS_EMULATED else [1, 7, 100]:
        ring = program_for(graph, kernels, 3, replace(limits, rows=100))
        assert (logits_at(ring, tokens, positions, chunk, PAGES) == expected).all()

    # The path crosses a split, and each of its rows follows a sibling that is not accepted.
    sequences = [sequence_of(tokens, pages=PAGES, slot=1)]
    rows = chain(tokens[:252])
    for position in range(252, 261):
        parent = len(rows) - 1
        rows.append(Row(0, position, parent=parent, draft=True))
        rows.append(Row(position, position, parent=parent, output=True, draft=True))
    assert (logits_of(program, rows, sequences) == expected[3:-1]).all()
    program.commit(rows, sequences, len(rows) - 1)
    assert (logits_of(program, chain([261], 261, outputs=[261]), sequences) == expected[-1]).all()
