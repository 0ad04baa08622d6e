"""Our quantisers, read back by the gguf package."""

import gguf
import numpy as np
import pytest

from lucebox.engine import Tensor, WeightType
from lucebox.errors import EngineError
from support.stepping import decoded

WEIGHTS = np.random.RandomState(0).standard_t(6, (64, 512)).astype(np.float32) / 50


def round_trip(values, kind):
    rows = len(values)
    return decoded(Tensor.from_array("t", values).converted(kind).read(range(rows)), kind, rows)


def loss(found):
    return np.linalg.norm(found - WEIGHTS) / np.linalg.norm(WEIGHTS)


@pytest.mark.parametrize(
    ("kind", "rival"), [("Q8_0", "Q8_0"), ("Q5_0", "Q5_0"), ("Q4_K", "Q4_1"), ("Q6_K", "Q5_1")]
)
def test_no_worse_than_ggufs_own_of_the_same_width(kind, rival):
    theirs = gguf.GGMLQuantizationType[rival]
    baseline = loss(gguf.dequantize(gguf.quantize(WEIGHTS, theirs), theirs))
    extra_bit = 2 if kind == "Q6_K" else 1
    assert loss(round_trip(WEIGHTS, WeightType[kind])) <= 1.01 * baseline / extra_bit


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_K", "Q6_K"])
def test_flat_rows(kind):
    values = np.repeat(np.float32([[0], [1], [-0.25], [1e-35]]), 256, 1)
    np.testing.assert_allclose(round_trip(values, WeightType[kind]), values, rtol=0.005, atol=1e-9)


def test_a_type_without_a_quantiser_is_refused():
    with pytest.raises(EngineError, match="no quantiser for IQ4_XS"):
        round_trip(WEIGHTS, WeightType.IQ4_XS)
