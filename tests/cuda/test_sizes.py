"""Tests the sizes at which kernels take another path, which the other suites do not reach."""

import numpy as np
import pytest

from lucebox.engine import NONE, Graph, KvCacheSpec, Limits, Row, Sampling, Tensor, pages_for
from support.stepping import attention_tolerance, chain, program_for, sequence_of

VOCABULARY = 248320  # Qwen3.6's


def test_attention_where_kv_splits_double_in_length(gpu):
    count = 16384 + 700
    head_dim = 32
    vocabulary = 499
    q, k, v = np.random.default_rng(0).standard_normal((3, vocabulary, head_dim), np.float32)
    graph = Graph()
    pair = (graph.embed(Tensor.from_array(name, x)) for name, x in (("k", k), ("v", v)))
    cache = graph.kv_cache(KvCacheSpec(1, head_dim))
    graph.store_kv(cache, *pair)
    graph.attention(cache, graph.embed(Tensor.from_array("q", q)), 0.5)
    program = program_for(graph, gpu, limits=Limits(2048, 1, count, pages_for(count), 1))
    tokens = np.random.default_rng(1).integers(vocabulary, size=count).tolist()
    sequence = sequence_of(tokens, pages=reversed(range(pages_for(count))))
    for start in range(0, count, 2048):
        program.trace(chain(tokens[start : start + 2048], start), [sequence], graph.ops[-2])

    def last(rows):
        return program.trace(chain(tokens[-rows:], count - rows), [sequence], graph.ops[-1])[0][-1]

    keys, values = (x[tokens].astype(np.float16).astype(float) for x in (k, v))
    weights = np.exp(0.5 * keys @ q[tokens[-1]])
    alone = last(1)
    assert np.abs(alone - weights @ values / weights.sum()).max() < attention_tolerance(gpu)
    assert (last(9) == alone).all() and (last(150) == alone).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
        {"temperature": 1.0, "top_k": 3000, "min_p": 0.001},
        {"temperature": 1.0, "top_p": 0.5},
    ],
)
def test_a_real_vocabulary_is_sampled_as_on_the_cpu(gpu, settings):
    logits = 4 * np.random.default_rng(0).standard_normal((2, VOCABULARY), np.float32)
    graph = Graph()
    graph.sample(graph.embed(Tensor.from_array("logits", logits)))
    rows = [Row(0, 0, output=True), Row(1, 1, parent=0, output=True)]
    expected, found = (
        program_for(graph, kernels, limits=Limits(2, 2, 64, 1, 1)).step(
            rows, [sequence_of([0, 1], Sampling(seed=5, logprobs=20, **settings))]
        )
        for kernels in ("reference", gpu)
    )
    for one, other in zip(expected, found, strict=True):
        assert one.token == other.token != NONE
        assert list(dict(other.top)) == list(dict(one.top))
        assert dict(other.top) == pytest.approx(dict(one.top), abs=1e-4)
