"""The engine's quantisers write blocks that the gguf package decodes closely."""

import gguf
import numpy as np
import pytest

from lucebox.engine import Tensor, WeightType
from lucebox.errors import EngineError
from support.matrices import decoded

WEIGHTS = np.random.RandomState(0).standard_t(6, (64, 512)).astype(np.float32) / 50


def round_trip(values, kind):
    rows = len(values)
    data = Tensor.from_array("t", values).converted(kind).read(range(rows))
    return decoded(data, kind, rows)


def relative_error(values):
    return np.linalg.norm(values - WEIGHTS) / np.linalg.norm(WEIGHTS)


@pytest.mark.parametrize(
    ("kind", "baseline_type"),
    [("Q8_0", "Q8_0"), ("Q5_0", "Q5_0"), ("Q4_K", "Q4_1"), ("Q6_K", "Q5_1")],
)
def test_no_worse_than_ggufs_own_of_the_same_width(kind, baseline_type):
    gguf_type = gguf.GGMLQuantizationType[baseline_type]
    baseline = relative_error(gguf.dequantize(gguf.quantize(WEIGHTS, gguf_type), gguf_type))
    # Q6_K has one bit more than Q5_1, which should halve the error.
    gain = 2 if kind == "Q6_K" else 1
    assert relative_error(round_trip(WEIGHTS, WeightType[kind])) <= 1.01 * baseline / gain


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_K", "Q6_K"])
def test_flat_rows(kind):
    values = np.repeat(np.float32([[0], [1], [-0.25], [1e-35]]), 256, 1)
    np.testing.assert_allclose(round_trip(values, WeightType[kind]), values, rtol=0.005, atol=1e-9)


def test_a_type_without_a_quantiser_is_refused():
    with pytest.raises(EngineError, match="no quantiser for IQ4_XS"):
        round_trip(WEIGHTS, WeightType.IQ4_XS)
