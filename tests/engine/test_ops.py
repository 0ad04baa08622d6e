"""Every op on every kernel set, against numpy in double precision."""

import numpy as np
import pytest

from lucebox.engine import Activation, Graph, KvCacheSpec, KvType, KvTypes, Tensor, WeightType
from lucebox.errors import EngineError
from support.matrices import random_matrix
from support.ops import MATMUL_ERROR, assert_matmul, exact_inputs, given, normal, run
from support.stepping import (
    attention_tolerance,
    is_gpu,
)


def attend(graph, q, k, v, head_dim, scale, window=0):
    cache = graph.kv_cache(KvCacheSpec(k.width // head_dim, head_dim, window))
    graph.store_kv(cache, k, v)
    graph.attention(cache, q, scale)


def test_one_input_feeds_matrices_of_different_types(kernels):
    kinds = (WeightType.Q4_K, WeightType.Q8_0, WeightType.BF16)
    pairs = [random_matrix(kind.name, kind, 20 + 30 * i, 256) for i, kind in enumerate(kinds)]
    x = exact_inputs(9, 256)
    graph = Graph()
    graph.matmul(given(graph, x), *(matrix for matrix, _ in pairs))
    for actual, (_, weights) in zip(run(graph, kernels, 9), pairs, strict=True):
        assert_matmul(actual, x, weights)


def test_matmul_adds_to_the_residual(kernels):
    matrix, weights = random_matrix("matrix", WeightType.Q6_K, 50, 256)
    x = exact_inputs(9, 256)
    residual = normal(9, 50)
    graph = Graph()
    graph.add_matmul(given(graph, residual, "residual"), given(graph, x), matrix)
    assert_matmul(run(graph, kernels, 9)[0], x, weights, residual)


@pytest.mark.parametrize("kind", [WeightType.Q8_0, WeightType.Q4_K], ids=["32", "256"])
def test_quantised_activations_lose_under_one_percent(kernels, kind):
    matrix, weights = random_matrix("matrix", kind, 64, 512)
    x = normal(8, 512)
    x[0] = 0
    graph = Graph()
    graph.matmul(given(graph, x), matrix)
    (actual,) = run(graph, kernels, 8)
    expected = x @ weights.T
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert not actual[0].any()


def test_glu(kernels):
    gate = normal(70, 40, seed=1)
    up = normal(70, 40, seed=2)
    x = normal(15, 40)
    x[0] *= 50  # This row reaches far into both tails of the sigmoid.
    graph = Graph()
    graph.glu(given(graph, x), Tensor.from_array("gate", gate), Tensor.from_array("up", up))
    g = x.astype(float) @ gate.T
    u = x.astype(float) @ up.T
    silu = g * (0.5 + 0.5 * np.tanh(g / 2))
    # A product that nearly cancels keeps the error of its terms. SiLU's slope is at most 1.1.
    g_error, u_error = (MATMUL_ERROR * np.abs(x) @ np.abs(w).T for w in (gate, up))
    bound = 1.1 * g_error * np.abs(u) + np.abs(silu) * u_error
    assert (np.abs(run(graph, kernels, 15)[0] - silu * u) <= bound).all()


@pytest.mark.parametrize(("groups", "width"), [(1, 1), (1, 256), (3, 42)])
def test_rms_norm(kernels, groups, width):
    x = normal(10, groups, width)
    weight = normal(width, seed=1)
    graph = Graph()
    graph.rms_norm(given(graph, x.reshape(10, -1)), Tensor.from_array("weight", weight), 0.1)
    expected = x / np.sqrt((x.astype(float) ** 2).mean(2, keepdims=True) + 0.1) * weight
    np.testing.assert_allclose(run(graph, kernels, 10)[0], expected.reshape(10, -1), rtol=2e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [7, 3], ids=["whole", "part"])
def test_rope(kernels, interleaved, pairs):
    x = normal(20, 3, 14)
    frequencies = 0.5 ** np.arange(pairs)
    graph = Graph()
    angles = graph.rope_angles(Tensor.from_array("frequencies", frequencies))
    graph.rope(given(graph, x.reshape(20, -1)), angles, 14, interleaved)
    first = 2 * np.arange(pairs) if interleaved else np.arange(pairs)
    second = first + (1 if interleaved else pairs)
    rotations = np.exp(1j * np.outer(range(20), frequencies))[:, None]
    rotated = (x[..., first] + 1j * x[..., second]) * rotations
    x = x.copy()
    x[..., first] = rotated.real
    x[..., second] = rotated.imag
    np.testing.assert_allclose(run(graph, kernels, 20)[0], x.reshape(20, -1), atol=2e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(2, 2, 64), (6, 2, 10), (50, 1, 2), (1, 1, 80), (2, 1, 512)]
)
@pytest.mark.parametrize("window", [0, 1, 300])
def test_attention_over_scattered_pages(kernels, heads, kv_heads, head_dim, window):
    count = 530  # three KV splits
    q = normal(count, heads, head_dim, seed=0)
    k = normal(count, kv_heads, head_dim, seed=1)
    v = normal(count, kv_heads, head_dim, seed=2)
    q /= max(1, head_dim / 80) ** 0.5
    graph = Graph()
    inputs = [given(graph, x.reshape(count, -1), str(i)) for i, x in enumerate((q, k, v))]
    attend(graph, *inputs, head_dim, 0.4, window)
    (actual,) = run(graph, kernels, count, pages=[30, 2, 17, 5, 39, 0, 8, 21, 9])

    def by_query_head(x):
        return x.astype(np.float16).astype(float).repeat(heads // kv_heads, 1).swapaxes(0, 1)

    k = by_query_head(k)
    v = by_query_head(v)
    weights = np.tril(np.exp(0.4 * q.swapaxes(0, 1) @ k.swapaxes(1, 2)))
    weights = np.triu(weights, 1 - (window or count))
    expected = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
    np.testing.assert_allclose(
        actual, expected.reshape(count, -1), atol=attention_tolerance(kernels)
    )


def test_the_cache_rounds_to_half_precision_as_numpy_does(kernels):
    halves = np.arange(0x7BFF, dtype=np.uint16)[::61][:500]
    low, high = (h.view(np.float16).astype(np.float32) for h in (halves, halves + 1))
    v = np.concatenate([(low + high) / 2, -np.nextafter((low + high) / 2, high)])[None]
    graph = Graph()
    zeros = given(graph, 0 * v, "zeros")
    values = given(graph, 0 * v)
    graph.bias(values, Tensor.from_array("values", v[0]))
    attend(graph, zeros, zeros, values, 500, 1.0)
    assert (run(graph, kernels, 1)[0] == v.astype(np.float16)).all()


@pytest.mark.parametrize(("kind", "loss"), [("Q8_0", 0.007), ("Q4_0", 0.1), ("TQ3_0", 0.2)])
@pytest.mark.parametrize("head_dim", [32, 96, 256])
def test_quantised_caches(kernels, kind, loss, head_dim):
    def attended(kernels, window):
        graph = Graph()
        attend(graph, *(given(graph, x, str(i)) for i, x in enumerate(qkv)), head_dim, 0.1, window)
        return run(graph, kernels, 140, KvTypes(KvType[kind], KvType[kind]))[0]

    qkv = normal(3, 140, 2 * head_dim)
    qkv[2, :, 5] *= 30  # The rotation keeps this outlier from costing its neighbours precision.
    alone = attended(kernels, 1)  # With a window of 1, each row gets its own value back.
    tolerance = 5 * attention_tolerance(kernels)
    assert 0 < np.linalg.norm(alone - qkv[2]) < loss * np.linalg.norm(qkv[2])
    np.testing.assert_allclose(attended(kernels, 0), attended("reference", 0), atol=tolerance)


@pytest.mark.parametrize("head_dim", [14, 96])
def test_an_f32_cache_loses_nothing(kernels, head_dim):
    q, k, v = qkv = normal(3, 140, head_dim)
    graph = Graph()
    attend(graph, *(given(graph, x, str(i)) for i, x in enumerate(qkv)), head_dim, 0.3)
    types = KvTypes(KvType.F32, KvType.F32)
    if is_gpu(kernels):
        with pytest.raises(EngineError, match="the bits of a cached value"):
            run(graph, kernels, 140, types)
        return
    weights = np.tril(np.exp(0.3 * q.astype(float) @ k.T))
    expected = weights / weights.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(run(graph, kernels, 140, types)[0], expected, atol=1e-5)


FUNCTIONS = {
    Activation.SILU: lambda x: x / (1 + np.exp(-x)),
    Activation.GELU: lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    Activation.QUICK_GELU: lambda x: x / (1 + np.exp(-1.702 * x)),
    Activation.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Activation.TANH: np.tanh,
    Activation.SOFTPLUS: lambda x: np.logaddexp(0, x),
}


@pytest.mark.parametrize("f", FUNCTIONS, ids=lambda f: f.name)
@pytest.mark.parametrize("part", [1, 3])
def test_mul_act(kernels, f, part):
    x = normal(9, 300 * part)
    gates = normal(9, 300, seed=1) * np.logspace(-2, 1.5, 9, dtype="f")[:, None]
    graph = Graph()
    graph.mul_act(given(graph, x), given(graph, gates, "gates"), f)
    expected = x * FUNCTIONS[f](gates.astype(float)).repeat(part, 1)
    np.testing.assert_allclose(run(graph, kernels, 9)[0], expected, rtol=1e-5, atol=1e-6)


def test_add_bias_scale_and_softcap(kernels):
    x = normal(9, 50)
    y = normal(9, 50, seed=1)
    biases = normal(50, seed=2)
    graph = Graph()
    total = given(graph, x)
    graph.add(total, given(graph, y, "other"))
    graph.bias(total, Tensor.from_array("biases", biases))
    graph.scale(total, Tensor.from_array("factor", [7]))
    graph.softcap(total, 30)
    expected = 30 * np.tanh((x + y + biases) * 7 / 30)
    np.testing.assert_allclose(run(graph, kernels, 9)[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    "kinds",
    [("F32", "F16", "BF16"), ("Q4_K", "Q8_0", "Q5_0"), ("NVFP4", "NVFP4", "FP8")],
    ids="-".join,
)
def test_routed_experts(kernels, kinds):
    count = 5
    intermediate_size = 64
    width = 256
    rows = 70
    shapes = (
        (count * intermediate_size, width),
        (count * intermediate_size, width),
        (count * width, intermediate_size),
    )
    pairs = [random_matrix(str(i), WeightType[kinds[i]], *shapes[i], seed=i) for i in range(3)]
    x = normal(rows, width) / 9
    logits = normal(rows, count, seed=1)
    biases, scales = normal(2, count, seed=2)
    graph = Graph()
    vectors = Tensor.from_array("biases", biases / 4), Tensor.from_array("scales", scales)
    route = graph.route(
        given(graph, logits, "logits"), 2, Activation.SIGMOID, *vectors, normalize=True
    )
    graph.experts(given(graph, x), route, [matrix for matrix, _ in pairs], Activation.SILU, None)

    scores = FUNCTIONS[Activation.SIGMOID](logits)
    ranks = (scores + biases / 4).argsort(1).argsort(1)
    scores = np.where(ranks >= count - 2, scores, 0)
    gate, up, down = (
        values.reshape(count, -1, values.shape[1]).swapaxes(1, 2) for _, values in pairs
    )
    outputs = (FUNCTIONS[Activation.SILU](x @ gate) * (x @ up)) @ down
    expected = np.einsum("re,erw->rw", scores / scores.sum(1, keepdims=True) * scales, outputs)
    (actual,) = run(graph, kernels, rows)
    tolerance = 1e-5 if kinds[0] == "F32" else 0.02
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
    assert (run(graph, kernels, 3)[0] == actual[:3]).all()


def test_conv(kernels):
    x = normal(20, 300)
    taps = normal(4, 300, seed=1)
    graph = Graph()
    graph.conv(
        graph.state(3, 300),
        given(graph, x),
        Tensor.from_array("taps", taps.ravel()),
        Activation.IDENTITY,
    )
    padded = np.pad(x, [(3, 0), (0, 0)])
    expected = sum(tap * padded[i : i + 20] for i, tap in enumerate(taps))
    np.testing.assert_allclose(run(graph, kernels, 20)[0], expected, atol=1e-5)


@pytest.mark.parametrize("tiled_key_heads", [False, True])
@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (7, 41)])
def test_the_delta_rule(kernels, tiled_key_heads, key_dim, value_dim):
    qk = normal(30, 4, key_dim)
    v = normal(30, 6, value_dim, seed=1)
    a, b = normal(2, 30, 6, seed=2)
    slopes = -np.exp(normal(6, seed=3))
    biases = normal(6, seed=4)
    graph = Graph()
    qkv = np.hstack([qk.reshape(30, -1), v.reshape(30, -1)])
    inputs = [given(graph, x, str(i)) for i, x in enumerate((qkv, a, b))]
    weights = [Tensor.from_array("slopes", slopes), Tensor.from_array("biases", biases)]
    graph.gated_delta_net(graph.state(6 * key_dim, value_dim), inputs, weights, tiled_key_heads)

    key_heads = np.arange(6) % 2 if tiled_key_heads else np.arange(6) // 3
    qk = qk / np.sqrt((qk.astype(float) ** 2).sum(-1, keepdims=True) + 1e-6)
    state = np.zeros((6, key_dim, value_dim))
    expected = []
    for t in range(30):
        q = qk[t, key_heads]
        k = qk[t, 2 + key_heads]
        state *= np.exp(slopes * np.logaddexp(0, a[t] + biases))[:, None, None]
        change = (v[t] - np.einsum("hk,hkv->hv", k, state)) / (1 + np.exp(-b[t, :, None]))
        state += k[:, :, None] * change[:, None]
        expected.append(np.einsum("hk,hkv->hv", q, state).ravel() / key_dim**0.5)
    np.testing.assert_allclose(run(graph, kernels, 30)[0], expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q5_1", "Q4_K"])
def test_head_matmul(kernels, kind):
    kind = WeightType[kind]
    columns = max(192, kind.block_size)
    stack, weights = random_matrix("stack", kind, 3 * 96, columns)
    x = exact_inputs(70, 3 * columns)
    graph = Graph()
    graph.head_matmul(given(graph, x), stack, 3)
    (whole,) = run(graph, kernels, 70)
    for parts in zip(np.hsplit(whole, 3), np.hsplit(x, 3), np.vsplit(weights, 3), strict=True):
        assert_matmul(*parts)
    for rows in (1, 9):
        assert (run(graph, kernels, rows)[0] == whole[:rows]).all()


@pytest.mark.parametrize(("has_biases", "limit"), [(True, 1.5), (True, 0), (False, 1.5)])
def test_experts_with_biases_and_a_limit(kernels, has_biases, limit):
    count = 4
    rows = 70
    shapes = (count, 64, 96), (count, 64, 96), (count, 96, 64)
    matrices = [normal(*shape, seed=i) / 6 for i, shape in enumerate(shapes)]
    biases = [normal(*shape[:2], seed=3 + i) for i, shape in enumerate(shapes)]
    x = normal(rows, 96)
    chosen = normal(rows, count, seed=6).argsort(1)[:, :2]
    shares = normal(rows, 2, seed=7)
    graph = Graph()
    route = given(graph, np.hstack([chosen, shares]), "route")
    stacks = [Tensor.from_array(f"matrix {i}", matrix) for i, matrix in enumerate(matrices)]
    vectors = [Tensor.from_array(f"biases {i}", b) for i, b in enumerate(biases) if has_biases]
    graph.experts(given(graph, x), route, stacks, Activation.QUICK_GELU, None, vectors, limit)

    def project(index, inputs):
        product = inputs @ matrices[index].swapaxes(1, 2)
        return product + biases[index][:, None] if has_biases else product

    gate = project(0, x.astype(float))
    up = project(1, x.astype(float))
    if limit:
        gate = np.minimum(gate, limit)
        up = np.clip(up, -limit, limit) + 1
    outputs = project(2, FUNCTIONS[Activation.QUICK_GELU](gate) * up)
    expected = np.einsum("rk,rkw->rw", shares, outputs[chosen, np.arange(rows)[:, None]])
    (actual,) = run(graph, kernels, rows)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert (run(graph, kernels, 3)[0] == actual[:3]).all()


@pytest.mark.parametrize("heads", [1, 3])
def test_slice_and_concat(kernels, heads):
    x = np.arange(9 * heads * 300).reshape(9, heads, 300)
    y = -np.arange(9 * heads * 5).reshape(9, heads, 5)
    graph = Graph()
    part = graph.slice(given(graph, x.reshape(9, -1)), 7, 293, heads)
    graph.concat(part, given(graph, y.reshape(9, -1), "other"), heads)
    assert (run(graph, kernels, 9)[0] == np.dstack([x[..., 7:], y]).reshape(9, -1)).all()


def test_scale_by_position(kernels):
    x = exact_inputs(30, 50)
    graph = Graph()
    graph.scale_by_position(given(graph, x), 0.3, 7)
    expected = x * (1 + 0.3 * np.log1p(np.arange(30) // 7))[:, None]
    (actual,) = run(graph, kernels, 30)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert (actual[:7] == x[:7]).all()


def test_offset_angles_are_those_of_a_later_position(kernels):
    def angles(offset):
        graph = Graph()
        graph.rope_angles(Tensor.from_array("frequencies", 0.5 ** np.arange(7)), offset=offset)
        return run(graph, kernels, 9)[0]

    assert (angles(2)[:-2] == angles(0)[2:]).all()
