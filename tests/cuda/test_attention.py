"""Attention's tilings, tails and commits, at the shapes that the other suites do not reach."""

from dataclasses import replace

import numpy as np
import pytest

from lucebox.engine import (
    MAX_DRAFTS,
    Activation,
    CacheUnit,
    Graph,
    Knob,
    KvCacheSpec,
    KvType,
    KvTypes,
    Program,
    Row,
    Tensor,
    Weights,
)
from support.ops import given, normal
from support.stepping import (
    LIMITS,
    attention_tolerance,
    chain,
    device_for,
    logits_of,
    program_for,
    sequence_of,
)


def load(graph, gpu, types):
    device = device_for(gpu)
    weights = Weights(device, graph.tensors.values())
    return device, Program(graph, [weights], replace(LIMITS, kv_types=types))


class Layer:
    """One attention op, whose token t has the query q[t], the key k[t] and the value v[t]."""

    def __init__(self, gpu, q, k, v, types=KvTypes()):  # noqa: B008
        self.graph = graph = Graph()
        cache = graph.kv_cache(KvCacheSpec(1, k.shape[1]))
        graph.store_kv(cache, given(graph, k, "k"), given(graph, v, "v"))
        graph.attention(cache, given(graph, q.reshape(len(q), -1), "q"), k.shape[1] ** -0.5)
        self.device, self.program = load(graph, gpu, types)
        self.sequences = [sequence_of([], pages=range(15, -1, -1))]

    def store(self, rows):
        self.program.trace(rows, self.sequences, self.graph.ops[-2])

    def attend(self, rows):
        return self.program.trace(rows, self.sequences, self.graph.ops[-1])[0]


def expected(q, k, v):
    k, v, q = (x.astype(np.float16).astype(float) for x in (k, v, q))
    scores = q @ k.T * k.shape[1] ** -0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).ravel()


@pytest.mark.parametrize(
    ("types", "tolerance"),
    [(KvTypes(), 1), (KvTypes(KvType.Q8_0, KvType.F16), 5)],
    ids=["f16", "mixed"],
)
def test_a_tree_that_fills_a_block_has_the_bits_of_decoding(gpu, types, tolerance):
    """These are the heads of Qwen3.6-27B, and 23 rows are the default tree."""
    depth = 800
    q, k, v = normal(41, 6, 256), normal(41, 256, seed=1), normal(41, 256, seed=2)
    tokens = np.random.default_rng(0).integers(41, size=depth + 1).tolist()
    layer = Layer(gpu, q, k, v, types)
    layer.store(chain(tokens[:600]))
    layer.store(chain(tokens[600:depth], 600))
    tree = chain(tokens[depth:], depth)
    for i in range(22):
        tree.append(Row(i, tree[i // 2].position + 1, parent=i // 2, draft=True))
    together = layer.attend(tree)
    wanted = expected(q[tokens[-1]], k[tokens], v[tokens])
    np.testing.assert_allclose(together[0], wanted, atol=tolerance * attention_tolerance(gpu))

    device = layer.device
    for turn, row in enumerate((0, 1, 4, 10, 22)):
        device.tune(Knob.ATTENTION, turn % len(device.candidates(Knob.ATTENTION)))
        assert (layer.attend(chain([tree[row].token], tree[row].position)) == together[row]).all()


def test_scores_that_keep_rising(gpu):
    """Some heads rescale their sums at every slice, and the others beside them seldom or never."""
    count = 400
    q, k, v = normal(count, 5, 32), normal(count, 32, seed=1), normal(count, 32, seed=2)
    k[:, 0] = np.arange(count) / 4
    q[:, :, 0] = [12, 2, 0.5, 0, -12]
    layer = Layer(gpu, q, k, v)
    layer.store(chain(range(count)))
    together = layer.attend(chain(range(count - 30, count), count - 30))
    np.testing.assert_allclose(together[-1], expected(q[-1], k, v), atol=attention_tolerance(gpu))
    assert (layer.attend(chain([count - 1], count - 1)) == together[-1]).all()


@pytest.mark.parametrize("kind", [KvType.F16, KvType.Q8_0, KvType.TQ3_0], ids=str)
def test_the_deepest_drafts_above_stale_cells(gpu, kind):
    """The pages hold NaNs from the drafts' positions on, which no row may meet."""
    depth = 79
    count = depth + MAX_DRAFTS
    q, k, v = normal(count + 1, 1, 64), normal(count + 1, 64, seed=1), normal(count + 1, 64, seed=2)
    k[count] = v[count] = np.nan
    layer = Layer(gpu, q, k, v, KvTypes(kind, kind))
    layer.store(chain([*range(depth), *[count] * 100]))
    plain = chain(range(depth, count), depth)
    drafted = layer.attend([row._replace(draft=True) for row in plain])
    assert np.isfinite(drafted).all() and (layer.attend(plain) == drafted).all()


def test_a_commit_of_more_caches_than_one_launch_takes(gpu):
    graph = Graph()
    keys = graph.embed(Tensor.from_array("k", normal(3, 32)))
    for _ in range(45):
        cache = graph.kv_cache(KvCacheSpec(1, 32))
        graph.store_kv(cache, keys, keys)
    graph.attention(cache, keys, 0.1)
    program = program_for(graph, gpu)
    drafts = [Row(0, 0, draft=True), Row(1, 0, draft=True)]
    committed, plain = [sequence_of([], pages=[1])], [sequence_of([], pages=[2])]
    program.trace(drafts, committed, graph.ops[-1])
    program.commit(drafts, committed, 1)
    program.trace(chain([1]), plain, graph.ops[-1])
    assert program.read(CacheUnit.PAGE, 1) == program.read(CacheUnit.PAGE, 2)
    assert program.read(CacheUnit.PAGE, 1) != program.read(CacheUnit.PAGE, 0)


@pytest.mark.parametrize("kind", [KvType.F16, KvType.Q4_0], ids=str)
@pytest.mark.parametrize("keeps_keys", [False, True])
def test_a_fused_layer_takes_three_launches(gpu, kind, keeps_keys):
    """Queries are as wide as keys here, so the values on the way reuse each other's buffers."""
    graph = Graph()
    q, k, v, gate = (given(graph, normal(3, 256, seed=i), str(i)) for i in range(4))
    angles = graph.rope_angles(Tensor.from_array("frequencies", normal(8)), 1.0, 0)
    first = len(graph.ops)
    k = graph.rms_norm(k, Tensor.from_array("k norm", normal(64)), 1e-6)
    graph.rope(k, angles, 64, False)
    cache = graph.kv_cache(KvCacheSpec(4, 64))
    graph.store_kv(cache, k, v)
    q = graph.rms_norm(q, Tensor.from_array("q norm", normal(64, seed=1)), 1e-6)
    graph.rope(q, angles, 64, True)
    out = graph.attention(cache, q, 0.1)
    graph.mul_act(out, gate, Activation.SIGMOID)
    layer = graph.ops[first:]
    if keeps_keys:
        graph.add(out, k)
    graph.sample(graph.select(out))
    device, program = load(graph, gpu, KvTypes(kind, kind))
    rows = [Row(0, 0, output=True), *(Row(i, 1, 0, 0, output=True, draft=True) for i in (1, 2))]
    sequences = [sequence_of([0, 0])]
    launches = [each.kernel for each in program.profiled_step(rows, sequences) if each.op in layer]
    assert (launches == ["prepare_heads", "attend", "merge_splits"]) != keeps_keys
    fused = logits_of(program, rows, sequences)
    device.tune(Knob.FUSION, device.candidates(Knob.FUSION)[-1])
    assert (logits_of(program, rows, sequences) == fused).all()


def test_a_newer_card_runs_the_kernels_of_a_turing(gpu, emulator):
    """The host must then plan for a Turing too, whose warps have room for fewer queries."""
    emulator("PTX", 75)
    q, k, v = normal(3, 56, 512), normal(3, 512, seed=1), normal(3, 512, seed=2)
    layer = Layer(gpu, q, k, v)
    layer.store(chain(range(2)))
    (found,) = layer.attend(chain([2], 2))
    np.testing.assert_allclose(found, expected(q[2], k, v), atol=attention_tolerance(gpu))
