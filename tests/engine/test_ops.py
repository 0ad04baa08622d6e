"""Every op on every kernel set, against numpy in double precision."""

import numpy as np
import pytest

from lucebox.engine import Graph, Tensor, WeightType
from support.stepping import chain, program_for, random_matrix, sequence_of


def run(graph, kernels, count, **options):
    """The last op's outputs, for the tokens 0, 1, 2 and so on."""
    tokens = list(range(count))
    program = program_for(graph, kernels)
    return program.trace(chain(tokens), [sequence_of(tokens, **options)], graph.ops[-1])


def given(graph, values, name="input"):
    return graph.embed(Tensor.from_array(name, values))


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def exact_inputs(rows, columns):
    """Values that survive quantisation to 8 bits, so that products can be checked tightly."""
    random = np.random.RandomState(rows)
    codes = random.randint(-127, 128, (rows, columns))
    codes[:, ::32] = 127
    codes[0] = -127  # the largest sums that a kernel can meet
    return codes * 2.0 ** random.randint(-9, -5, (rows, 1))


def assert_product(found, x, weights, before=0):
    bound = 4e-6 * (np.abs(x) @ np.abs(weights).T + np.abs(before))
    assert (np.abs(found - (before + x @ weights.T)) <= bound).all()


@pytest.mark.parametrize("kind", WeightType, ids=lambda kind: kind.name)
class TestEveryWeightType:
    def test_embed(self, kernels, kind):
        table, values = random_matrix("table", kind, 45, 512)
        graph = Graph()
        graph.embed(table)
        np.testing.assert_allclose(run(graph, kernels, 45)[0], values, rtol=1e-6, atol=1e-6)

    def test_matmul_at_every_tile_height(self, kernels, kind):
        columns = 3 * kind.block if kind.block > 1 else 77
        matrix, weights = random_matrix("matrix", kind, 75, columns)
        x = exact_inputs(27, columns)
        graph = Graph()
        graph.matmul(given(graph, x), matrix)
        (whole,) = run(graph, kernels, 27)
        assert_product(whole, x, weights)
        for rows in range(1, 14):
            assert (run(graph, kernels, rows)[0] == whole[:rows]).all()

    def test_matmul_does_not_overflow_on_the_largest_codes(self, kernels, kind):
        matrix, _ = random_matrix("matrix", kind, 1, 256)
        raw = np.frombuffer(matrix.read(range(1)), np.uint8).reshape(-1, kind.block_bytes).copy()
        if kind.block > 1:
            raw[:, 4:-2] = 0x80 if kind is WeightType.Q8_0 else 0xFF
        matrix = Tensor("matrix", kind, (1, 256), lambda _: raw.tobytes())
        x = np.full((1, 256), -1.0)
        graph = Graph()
        graph.matmul(given(graph, x), matrix)
        assert_product(run(graph, kernels, 1)[0], x, matrix.to_array().astype(float))


def test_one_input_feeds_matrices_of_different_types(kernels):
    kinds = (WeightType.Q4_K, WeightType.Q8_0, WeightType.BF16)
    pairs = [random_matrix(kind.name, kind, 20 + 30 * i, 256) for i, kind in enumerate(kinds)]
    x = exact_inputs(9, 256)
    graph = Graph()
    graph.matmul(given(graph, x), *(matrix for matrix, _ in pairs))
    for found, (_, weights) in zip(run(graph, kernels, 9), pairs, strict=True):
        assert_product(found, x, weights)


def test_matmul_adds_to_the_residual(kernels):
    matrix, weights = random_matrix("matrix", WeightType.Q6_K, 50, 256)
    x, residual = exact_inputs(9, 256), normal(9, 50)
    graph = Graph()
    graph.add_matmul(given(graph, residual, "residual"), given(graph, x), matrix)
    assert_product(run(graph, kernels, 9)[0], x, weights, residual)


@pytest.mark.parametrize("kind", [WeightType.Q8_0, WeightType.Q4_K], ids=["32", "256"])
def test_quantised_activations_lose_under_one_percent(kernels, kind):
    matrix, weights = random_matrix("matrix", kind, 64, 512)
    x = normal(8, 512)
    x[0] = 0
    graph = Graph()
    graph.matmul(given(graph, x), matrix)
    (found,), wanted = run(graph, kernels, 8), x @ weights.T
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
    assert not found[0].any()


def test_gated(kernels):
    gate, up, x = normal(70, 40, seed=1), normal(70, 40, seed=2), normal(15, 40)
    x[0] *= 50  # far into both tails of the sigmoid
    graph = Graph()
    graph.gated(given(graph, x), Tensor.from_array("gate", gate), Tensor.from_array("up", up))
    g, u = x.astype(float) @ gate.T, x.astype(float) @ up.T
    wanted = g * (0.5 + 0.5 * np.tanh(g / 2)) * u
    np.testing.assert_allclose(run(graph, kernels, 15)[0], wanted, rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("width", [1, 42, 256])
def test_rms_norm(kernels, width):
    x, gains = normal(10, width), normal(width, seed=1)
    graph = Graph()
    graph.rms_norm(given(graph, x), Tensor.from_array("gains", gains), 0.1)
    wanted = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 0.1) * gains
    np.testing.assert_allclose(run(graph, kernels, 10)[0], wanted, rtol=2e-6)


@pytest.mark.parametrize("neighbours", [False, True])
@pytest.mark.parametrize("pairs", [7, 3], ids=["whole", "part"])
def test_rope(kernels, neighbours, pairs):
    x, frequencies = normal(20, 3, 14), 0.5 ** np.arange(pairs)
    graph = Graph()
    angles = graph.angles(Tensor.from_array("frequencies", frequencies))
    graph.rope("rope", given(graph, x.reshape(20, -1)), angles, 14, neighbours)
    first = 2 * np.arange(pairs) if neighbours else np.arange(pairs)
    second = first + (1 if neighbours else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.outer(range(20), frequencies))[
        :, None
    ]
    x = x.copy()
    x[..., first], x[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(run(graph, kernels, 20)[0], x.reshape(20, -1), atol=2e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(2, 2, 64), (6, 2, 10), (50, 1, 2), (1, 1, 80)]
)
def test_attention_over_scattered_pages(kernels, heads, kv_heads, size):
    count = 530  # three spans
    q, k, v = (normal(count, n, size, seed=i) for i, n in enumerate((heads, kv_heads, kv_heads)))
    graph = Graph()
    inputs = (
        given(graph, x.reshape(count, -1), name) for x, name in zip((q, k, v), "qkv", strict=True)
    )
    graph.attention("attention", *inputs, size, 0.4)
    (found,) = run(graph, kernels, count, pages=[30, 2, 17, 5, 39, 0, 8, 21, 9])

    k, v = (
        x.astype(np.float16).astype(float).repeat(heads // kv_heads, 1).swapaxes(0, 1)
        for x in (k, v)
    )
    weights = np.tril(np.exp(0.4 * q.swapaxes(0, 1) @ k.swapaxes(1, 2)))
    wanted = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
    np.testing.assert_allclose(found, wanted.reshape(count, -1), atol=2e-5)


def test_the_cache_rounds_to_half_precision_as_numpy_does(kernels):
    halves = np.arange(0x7BFF, dtype=np.uint16)[::61][:500]
    low, high = (h.view(np.float16).astype(np.float32) for h in (halves, halves + 1))
    v = np.concatenate([(low + high) / 2, -np.nextafter((low + high) / 2, high)])[None]
    graph = Graph()
    zeros = given(graph, 0 * v, "zeros")
    graph.attention("attention", zeros, zeros, given(graph, v), 1000, 1.0)
    assert (run(graph, kernels, 1)[0] == v.astype(np.float16)).all()
