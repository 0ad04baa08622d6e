"""The ops of the compression scorer on every kernel set, against numpy in double precision."""

from dataclasses import replace

import numpy as np
import pytest

from lucebox.engine import Graph, KvCacheSpec, KvType, KvTypes, Tensor
from lucebox.errors import EngineError
from support.stepping import LIMITS, attention_tolerance, chain, program_for, sequence_of

BLOCK = 128
COUNT = 13 * BLOCK + 5
BLOCKS = 15
LONG = replace(LIMITS, context=BLOCKS * BLOCK - 9)
PAGES = np.random.RandomState(0).permutation(40).tolist()
SHAPES = pytest.mark.parametrize(("n_heads", "n_kv_heads", "head_dim"), [(2, 2, 64), (6, 2, 10)])


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float16).astype(float)


def embedded(graph, x):
    """Returns a value that is x[token] in each row."""
    return graph.embed(Tensor.from_array(str(len(graph.ops)), x.reshape(len(x), -1)))


def cached(graph, k, v, window=0):
    cache = graph.kv_cache(KvCacheSpec(*k.shape[1:], window))
    graph.store_kv(cache, embedded(graph, k), embedded(graph, v))
    return cache


def run(graph, kernels, count=COUNT, chunk=700, outputs=(), threads=2):
    program = program_for(graph, kernels, threads, LONG)
    tokens = list(range(count))
    sequence = sequence_of(tokens, pages=PAGES)
    steps = (chain(tokens[i : i + chunk], i, outputs=outputs) for i in range(0, count, chunk))
    return np.concatenate([program.trace(rows, [sequence], graph.ops[-1])[0] for rows in steps])


def attention_scores(q, k):
    """Returns the dot products as [head][query][key]."""
    return q.swapaxes(0, 1) @ k.repeat(q.shape[1] // k.shape[1], 1).transpose(1, 2, 0)


def causal_softmax(scores, seen=True):
    weights = np.tril(np.exp(scores)) * seen
    return weights / weights.sum(-1, keepdims=True)


@SHAPES
def test_salience_is_the_most_attention_of_any_head_in_any_layer(
    kernels, n_heads, n_kv_heads, head_dim
):
    count = 203
    rows = [0, 64, *range(195, 203)]
    graph = Graph()
    out = None
    expected = np.zeros((len(rows), LONG.context))
    for layer in range(2):
        q = normal(count, n_heads, head_dim, seed=layer)
        k = normal(count, n_kv_heads, head_dim, seed=layer + 2)
        queries = graph.select(embedded(graph, q))
        out = graph.salience(cached(graph, k, k), queries, 0.4, LONG.context, out)
        largest = causal_softmax(0.4 * attention_scores(q, k)).max(0)[rows]
        expected[:, :count] = np.maximum(expected[:, :count], largest)
    found = run(graph, kernels, count, outputs=rows)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-9)
    assert (run(graph, kernels, count, 50, rows, threads=1) == found).all()


@SHAPES
def test_blocks_are_ranked_on_one_scale(kernels, n_heads, n_kv_heads, head_dim):
    q = normal(COUNT, n_heads, head_dim)
    k = normal(COUNT, n_kv_heads, head_dim, seed=1)
    k[3 * BLOCK : 4 * BLOCK] *= 4  # a scale of each block's own would hide this
    graph = Graph()
    margin = 0.25
    graph.rank_blocks(cached(graph, k, k), embedded(graph, q), margin, LONG.context)
    found = run(graph, kernels).reshape(COUNT, n_heads, BLOCKS)

    mean_keys = k[: 13 * BLOCK].reshape(13, BLOCK, n_kv_heads, head_dim).mean(1)
    scores = attention_scores(q, mean_keys).swapaxes(0, 1)
    for own in range(14):
        rows = slice(own * BLOCK, (own + 1) * BLOCK)
        # A row sees the first two blocks and the nearest four, and in the last two blocks all.
        far = range(2, own - 3 if own < 12 else 0)
        assert found[rows][..., [b for b in range(own + 1) if b not in far]].all()
        assert not found[rows, :, own + 1 :].any()
        if far:
            lead = scores[rows][..., far] + margin - scores[rows, :, : own - 1].max(2)[..., None]
            assert (found[rows][..., far] == (lead >= 0))[abs(lead) > 1e-4].all()
            assert 0 < found[rows][..., far].mean() < 0.7


@SHAPES
def test_attention_skips_masked_blocks_but_never_its_own(kernels, n_heads, n_kv_heads, head_dim):
    count = 5 * BLOCK + 5
    q, k, v = (
        normal(count, n, head_dim, seed=i) for i, n in enumerate((n_heads, n_kv_heads, n_kv_heads))
    )
    mask = normal(count, n_heads, BLOCKS, seed=3) > 0
    graph = Graph()
    graph.attention(
        cached(graph, k, v), embedded(graph, q), 0.4, mask=embedded(graph, mask.astype(float))
    )
    found = run(graph, kernels, count)

    block = np.arange(count) // BLOCK
    seen = mask.swapaxes(0, 1)[..., block] | (block[:, None] == block)
    weights = causal_softmax(0.4 * attention_scores(q, k), seen)
    expected = (weights @ v.repeat(n_heads // n_kv_heads, 1).swapaxes(0, 1)).swapaxes(0, 1)
    np.testing.assert_allclose(
        found, expected.reshape(count, -1), atol=attention_tolerance(kernels)
    )


def test_sparse_attention_has_the_same_bits_in_any_steps(kernels):
    q, k, v = (normal(COUNT, n, 8, seed=i) for i, n in enumerate((3, 1, 1)))
    graph = Graph()
    cache = cached(graph, k, v)
    queries = embedded(graph, q)
    graph.attention(cache, queries, 0.4, mask=graph.rank_blocks(cache, queries, 0.1, LONG.context))
    assert (run(graph, kernels) == run(graph, kernels, chunk=29, threads=1)).all()


def test_each_sequence_of_a_step_ranks_its_own_blocks(kernels):
    q = normal(COUNT, 2, 8)
    k = normal(COUNT, 1, 8, seed=1)
    graph = Graph()
    graph.rank_blocks(cached(graph, k, k), embedded(graph, q), 0.1, LONG.context)
    program = program_for(graph, kernels, limits=replace(LONG, rows=2200))
    texts = list(range(COUNT)), list(range(COUNT))[::-1]
    sequences = [sequence_of(t, pages=PAGES[i::2]) for i, t in enumerate(texts)]
    rows = chain(texts[0][:1100]) + chain(texts[1][:1100], sequence=1, first_row=1100)
    (together,) = program.trace(rows, sequences, graph.ops[-1])
    (alone,) = program.trace(chain(texts[1][:1100]), sequences[1:], graph.ops[-1])
    assert (together[1100:] == alone).all()
    assert (together[:1100] != alone).any()


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g, cache, q: g.salience(cache, q, 1, LONG.context), "must hold the output rows"),
        (lambda g, cache, q: g.salience(cache, g.select(q), 1, 100), "is 100 wide"),
        (lambda g, cache, q: g.rank_blocks(cache, q, 1, 100), "is 1 wide"),
        (lambda g, cache, q: g.attention(cache, q, 1, mask=q), "is 32 wide"),
    ],
)
def test_wrong_shapes_are_refused(add, message):
    graph = Graph()
    x = normal(4, 1, 32)
    add(graph, cached(graph, x, x), embedded(graph, x))
    with pytest.raises(EngineError, match=message):
        program_for(graph, limits=LONG)


@pytest.mark.parametrize(("window", "keys"), [(8, KvType.F16), (0, KvType.Q8_0)])
def test_ranking_needs_all_keys_in_half_precision(window, keys):
    graph = Graph()
    x = normal(4, 1, 32)
    graph.rank_blocks(cached(graph, x, x, window), embedded(graph, x), 1, LONG.context)
    with pytest.raises(EngineError, match="every key of the past"):
        program_for(graph, limits=replace(LONG, kv_types=KvTypes(keys)))
