"""Every weight type on every kernel set, against numpy in double precision."""

from itertools import product

import numpy as np
import pytest

from lucebox.engine import Graph, Knob, WeightType
from support.matrices import matrix_from_bits, random_matrix
from support.ops import assert_matmul, exact_inputs, given, run
from support.stepping import chain, is_gpu, program_for, sequence_of


@pytest.mark.parametrize("kind", WeightType, ids=lambda kind: kind.name)
class TestEveryWeightType:
    def test_embed(self, kernels, kind):
        table, values = random_matrix("table", kind, 45, 512)
        graph = Graph()
        graph.embed(table)
        np.testing.assert_allclose(run(graph, kernels, 45)[0], values, rtol=1e-6, atol=1e-6)

    def test_matmul_at_every_tile_height(self, kernels, kind):
        columns = 3 * kind.block_size if kind.block_size > 1 else 77
        matrix, weights = random_matrix("matrix", kind, 75, columns)
        x = exact_inputs(75, columns)
        graph = Graph()
        graph.matmul(given(graph, x), matrix)
        (whole,) = run(graph, kernels, 75)
        assert_matmul(whole, x, weights)
        for rows in (1, 8, 9, 33) if is_gpu(kernels) else range(1, 14):
            assert (run(graph, kernels, rows)[0] == whole[:rows]).all()

    def test_matmul_of_long_rows(self, kernels, kind):
        matrix, weights = random_matrix("matrix", kind, 17, 11 * 256)
        x = exact_inputs(65, 11 * 256)
        graph = Graph()
        graph.matmul(given(graph, x), matrix)
        (whole,) = run(graph, kernels, 65)
        assert_matmul(whole, x, weights)
        assert (run(graph, kernels, 10)[0] == whole[:10]).all()
        if is_gpu(kernels):  # By default, so small a matrix never meets the kernel for trees.
            program = program_for(graph, kernels)
            device = program.weights[0].device
            device.tune(Knob.VERIFY, device.candidates(Knob.VERIFY)[-1])
            tokens = list(range(17))
            (found,) = program.trace(chain(tokens), [sequence_of(tokens)], graph.ops[-1])
            assert (found == whole[:17]).all()

    def test_matmul_does_not_overflow_on_extreme_codes(self, kernels, kind):
        """Each row's block is two runs of a byte, so that extreme codes meet extreme scales."""
        extremes = (0x00, 0x77, 0x80, 0xFF) if kind.block_size > 1 else (0x3F,)
        offsets = np.arange(kind.block_bytes)
        rows = [
            np.where(offsets < cut, first, second)
            for first, second in product(extremes, repeat=2)
            for cut in (8, 16, kind.block_bytes - 18, kind.block_bytes - 14)
        ]
        blocks = np.repeat(np.uint8(rows), 256 // kind.block_size, axis=0)
        matrix, weights = matrix_from_bits("matrix", kind, blocks, 256, np.random.RandomState(0))
        x = np.repeat([[1.0], [-1.0]] * 10, 256, axis=1)
        graph = Graph()
        graph.matmul(given(graph, x), matrix)
        for count in (2,) if is_gpu(kernels) else (2, 20):
            assert_matmul(run(graph, kernels, count)[0], x[:count], weights)
