"""The ops and the spans that images and encoders need, against numpy."""

import math

import numpy as np
import pytest

from lucebox.engine import Activation, Axis, Graph, ImageSpan, KvCacheSpec, Row, Sampling, Tensor
from lucebox.engine.batch import Rows
from lucebox.errors import EngineError
from support.ops import given, normal, run
from support.stepping import attention_tolerance, chain, program_for, sequence_of


def vector(name, values):
    return Tensor.from_array(name, values)


def traced(graph, kernels, rows, images, inputs=None):
    sequence = sequence_of(range(rows[-1].position + 1))
    sequence.images = images
    return program_for(graph, kernels).trace(rows, [sequence], graph.ops[-1], inputs)[0]


@pytest.mark.parametrize("width", [7, 72, 300])
def test_layer_norm(kernels, width):
    x = normal(3, width) + np.array([[0], [50], [-1000]], np.float32)  # the mean must go first
    weight, biases = normal(2, width, seed=1)
    graph = Graph()
    graph.layer_norm(given(graph, x), vector("weight", weight), vector("biases", biases), 1e-5)
    centered = x.astype(float) - x.astype(float).mean(1, keepdims=True)
    expected = centered / np.sqrt(centered.var(1, keepdims=True) + 1e-5) * weight + biases
    np.testing.assert_allclose(run(graph, kernels, 3)[0], expected, atol=1e-3)


def test_a_bias_with_the_exact_gelu_follows_a_matmul(kernels):
    x = np.linspace(-8, 8, 10 * 64, dtype=np.float32).reshape(10, 64)
    biases = normal(64)
    graph = Graph()
    (y,) = graph.matmul(given(graph, x), Tensor.from_array("identity", np.eye(64)))
    graph.bias(y, vector("biases", biases), Activation.EXACT_GELU)
    summed = x.astype(float) + biases
    expected = summed / 2 * (1 + np.vectorize(math.erf)(summed / math.sqrt(2)))
    # The tanh form is up to 5e-4 off.
    np.testing.assert_allclose(run(graph, kernels, 10)[0], expected, atol=1e-5)


def test_clamp(kernels):
    x = normal(3, 40)
    graph = Graph()
    graph.clamp(given(graph, x), vector("bounds", [-0.5, 1]))
    np.testing.assert_allclose(run(graph, kernels, 3)[0], x.clip(-0.5, 1), atol=1e-6)


def test_parts_of_an_input_replace_and_add(kernels):
    inputs = normal(2, 12)
    graph = Graph()
    x = given(graph, np.ones((3, 4)))
    graph.overlay_input(x)
    graph.add_input(x, 8)
    rows = [
        row._replace(input=index) for row, index in zip(chain(range(3)), [1, -1, 0], strict=True)
    ]
    sums = inputs[:, :4] + inputs[:, 8:]
    assert (traced(graph, kernels, rows, (), inputs) == [sums[1], np.ones(4), sums[0]]).all()


def test_rotary_positions_follow_the_images(kernels):
    graph = Graph()
    graph.rope_angles(vector("frequencies", [0.1] * 3), axes=vector("axes", list(Axis)))
    images = (ImageSpan(1, 2, 3), ImageSpan(8, 2, 1))
    rows = [*chain([0] * 11), Row(0, 11, parent=10, draft=True)]
    first = [(1, 1 + y, 1 + x) for y in range(2) for x in range(3)]
    expected = [(0, 0, 0), *first, (4, 4, 4), (5, 5, 5), (5, 6, 5), (7, 7, 7), (8, 8, 8)]
    sines = traced(graph, kernels, rows, images)[:, 3:]
    np.testing.assert_allclose(sines, np.sin(0.1 * np.array(expected)), atol=1e-6)


@pytest.mark.parametrize("window", [0, 40])
def test_the_rows_of_a_bidirectional_image_see_each_other(kernels, window):
    count = 110
    q, k, v = normal(3, count, 32).astype(np.float16).astype(np.float32)
    graph = Graph()
    cache = graph.kv_cache(KvCacheSpec(1, 32, window))
    graph.store_kv(cache, given(graph, k, "k"), given(graph, v, "v"))
    graph.attention(cache, given(graph, q, "q"), 0.2, whole_images=True)
    images = (ImageSpan(3, 8, 10, True), ImageSpan(85, 2, 3), ImageSpan(95, 3, 3, True))

    query, key = np.ogrid[:count, :count]
    visible = key <= query
    for image in images[::2]:
        visible[image.start : image.end, image.start : image.end] = True
    weights = np.exp(0.2 * q @ k.T) * visible * (key > query - (window or count))
    expected = weights / weights.sum(1, keepdims=True) @ v
    found = traced(graph, kernels, chain(range(count)), images)
    np.testing.assert_allclose(found, expected, atol=attention_tolerance(kernels))


@pytest.mark.parametrize("images", [[(2, 2, 2), (5, 1, 1)], [(0, 0, 4)], [(0, 2**16, 2**16)]])
def test_images_that_overlap_or_have_no_size_are_refused(images):
    graph = Graph()
    given(graph, normal(8, 4))
    with pytest.raises(EngineError, match=r"image \d cannot have"):
        traced(graph, None, chain(range(8)), tuple(ImageSpan(*image) for image in images))


def test_penalties_skip_the_keys_of_an_image(kernels):
    graph = Graph()
    graph.sample(given(graph, [[0, 1, 1.2, 0.9]] * 4))
    sequence = sequence_of([-(2**31), -1, 2, 0], Sampling(repetition_penalty=2))
    rows = chain([0, 0, 2, 0], outputs=[3])
    assert program_for(graph, kernels).step(rows, [sequence])[0].token == 1


def test_a_step_in_slices_has_the_same_bits(kernels):
    graph = Graph()
    x = given(graph, normal(9, 32))
    graph.add_input(x)
    cache = graph.kv_cache(KvCacheSpec(1, 32))
    for _ in range(2):  # The layers share their cache.
        graph.store_kv(cache, x, x)
        graph.add(x, graph.attention(cache, x, 0.1, non_causal=True))
    graph.output(x)
    program = program_for(graph, kernels)
    rows = Rows(12)
    rows.add_sequence(range(9), 0)
    rows.add_sequence([4, 2, 7], 1)
    sequences = [sequence_of((), pages=[page]) for page in range(2)]
    inputs = normal(12, 32, seed=1)

    slices = program.forward_in_slices(rows, sequences, 0, inputs)
    with pytest.raises(StopIteration) as end:
        while True:
            next(slices)
    alone = program.forward(chain([4, 2, 7], outputs=range(3)), sequences, 0, inputs[9:])
    assert (end.value.value[9:] == alone).all()
