"""Gemma's per-layer embeddings have more values, and more bytes, than an int can count."""

import numpy as np
import pytest

from lucebox.engine import Graph, Tensor, WeightType
from support.matrices import random_matrix
from support.stepping import chain, program_for, sequence_of

pytestmark = pytest.mark.slow
VOCABULARY = 262144
COLUMNS = 42 * 256  # Gemma 4 E4B's
LAST_ROWS = range(VOCABULARY - 32, VOCABULARY)


class TableOfLastRows(Tensor):
    """Only its last rows are written, so a CPU gives memory to no others."""

    def slices(self):
        yield LAST_ROWS


def test_the_last_layer_of_the_last_tokens(kernels):
    rows, values = random_matrix("rows", WeightType.Q8_0, len(LAST_ROWS), COLUMNS)
    data = rows.read(range(rows.rows))
    graph = Graph()
    table = TableOfLastRows("table", rows.type, (VOCABULARY, COLUMNS), lambda _: data)
    graph.slice(graph.embed(table), COLUMNS - 256, 256)
    program = program_for(graph, kernels)
    (actual,) = program.trace(chain(LAST_ROWS), [sequence_of(LAST_ROWS)], graph.ops[-1])
    np.testing.assert_allclose(actual, values[:, -256:], rtol=1e-6)
